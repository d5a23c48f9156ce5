"""What the fork server imports before any rank starts. It would pass over an ImportError here in silence."""

import contextlib
import functools
import importlib
import importlib.util
import multiprocessing
import sys
import warnings

_SOAP = "emerging_optimizers.legacy_soap"

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Megatron warns of each optional package that is missing.
    # Megatron 0.21 offers Muon only if it can also import SOAP, by a name that Emerging-Optimizers 0.3 does not have.
    if importlib.util.find_spec("emerging_optimizers") and not importlib.util.find_spec(_SOAP):
        sys.modules[_SOAP] = importlib.import_module("emerging_optimizers.soap.soap")
    import lightning.pytorch  # noqa: F401
    import megatron.core.dist_checkpointing.strategies.torch
    import megatron.core.models.gpt.gpt_layer_specs
    import megatron.core.optimizer  # noqa: F401
    import pytest  # noqa: F401

    import moe_plugin.megatron  # noqa: F401

    _writer = None
    with contextlib.suppress(ModuleNotFoundError):  # 0.20 dropped it.
        import megatron.core.dist_checkpointing.strategies.filesystem_async as _writer

# Megatron 0.16's checkpoint writer spawns a helper that imports PyTorch anew on every rank. Forking it is quicker.
if hasattr(_writer, "_get_write_results_queue"):
    _writer._get_write_results_queue = functools.cache(lambda: multiprocessing.get_context("fork").Manager().Queue())
