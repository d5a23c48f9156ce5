"""What the fork server imports before any rank starts."""

import contextlib
import functools
import multiprocessing
import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Megatron warns of each optional package that is missing.
    import lightning.pytorch  # noqa: F401
    import megatron.core.dist_checkpointing.strategies.filesystem_async
    import megatron.core.dist_checkpointing.strategies.torch
    import megatron.core.models.gpt.gpt_layer_specs
    import megatron.core.optimizer
    import pytest  # noqa: F401

    with contextlib.suppress(ModuleNotFoundError):
        import megatron.training  # It comes with 0.21.

# Megatron 0.16's checkpoint writer spawns a helper that imports PyTorch anew on every rank. Forking it is quicker.
_writer = megatron.core.dist_checkpointing.strategies.filesystem_async
if hasattr(_writer, "_get_write_results_queue"):
    _writer._get_write_results_queue = functools.cache(lambda: multiprocessing.get_context("fork").Manager().Queue())
