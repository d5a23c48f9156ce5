"""A Mixture-of-Experts layer for PyTorch. The `megatron` and `lightning` packages put it into those hosts."""

import importlib
from typing import TYPE_CHECKING, Any

from moe_plugin.config import Balance, BalanceLoss, Bias, Capacity, MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.merge import Scales
from moe_plugin.presets import preset

if TYPE_CHECKING:
    from moe_plugin.balance import balance_loss
    from moe_plugin.capacity import rank_keep
    from moe_plugin.layer import MoE
    from moe_plugin.replay import record_routes, replay_routes
    from moe_plugin.routing import Routes, route
    from moe_plugin.step import Step

__all__ = [
    "Balance",
    "BalanceLoss",
    "Bias",
    "Capacity",
    "ConfigError",
    "MoE",
    "MoEConfig",
    "Routes",
    "Scales",
    "Step",
    "balance_loss",
    "preset",
    "rank_keep",
    "record_routes",
    "replay_routes",
    "route",
]

# Imported on first use, so that reading a recipe does not wait for PyTorch.
_MODULES = {
    "MoE": "layer",
    "Routes": "routing",
    "Step": "step",
    "balance_loss": "balance",
    "rank_keep": "capacity",
    "record_routes": "replay",
    "replay_routes": "replay",
    "route": "routing",
}


def __getattr__(name: str) -> Any:
    if name in ("lightning", "megatron"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
