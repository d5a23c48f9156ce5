"""What the fork server imports before any rank starts."""

import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Megatron warns of each optional package that is missing.
    import lightning.pytorch  # noqa: F401
    import megatron.core.dist_checkpointing.strategies.torch
    import megatron.core.models.gpt.gpt_layer_specs
    import megatron.core.optimizer  # noqa: F401
    import pytest  # noqa: F401
