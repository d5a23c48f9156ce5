"""A layer's options, presets, schedules and merge rules. Nothing here imports PyTorch."""

from moe_plugin.config.options import (
    MAX_EXPERTS,
    MAX_ROUTES,
    MAX_TOP_K,
    MAX_WIDTH,
    Activation,
    Balance,
    BalanceLoss,
    Bias,
    Capacity,
    KernelChoice,
    MoEConfig,
    Scope,
)

__all__ = [
    "MAX_EXPERTS",
    "MAX_ROUTES",
    "MAX_TOP_K",
    "MAX_WIDTH",
    "Activation",
    "Balance",
    "BalanceLoss",
    "Bias",
    "Capacity",
    "KernelChoice",
    "MoEConfig",
    "Scope",
]
