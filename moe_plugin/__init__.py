"""A Mixture-of-Experts layer for PyTorch. Its `megatron`, `lightning` and `transformers` packages serve those hosts."""

import importlib
from typing import TYPE_CHECKING, Any

from moe_plugin.config import Balance, BalanceLoss, Bias, Capacity, KernelChoice, MoEConfig
from moe_plugin.config.merge import Scales
from moe_plugin.config.presets import preset
from moe_plugin.errors import ConfigError

if TYPE_CHECKING:
    from moe_plugin.balancing.bias import BiasController
    from moe_plugin.balancing.losses import balance_loss
    from moe_plugin.balancing.report import LayerReport
    from moe_plugin.balancing.step import Step
    from moe_plugin.dispatch.capacity import rank_keep
    from moe_plugin.layer import MoE
    from moe_plugin.routing.replay import record_routes, replay_routes
    from moe_plugin.routing.scores import Routes, route
    from moe_plugin.sharding import shard

__all__ = [
    "Balance",
    "BalanceLoss",
    "Bias",
    "BiasController",
    "Capacity",
    "ConfigError",
    "KernelChoice",
    "LayerReport",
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
    "shard",
]

# Imported on first use, so that reading a recipe does not wait for PyTorch.
_MODULES = {
    "BiasController": "balancing.bias",
    "LayerReport": "balancing.report",
    "MoE": "layer",
    "Routes": "routing.scores",
    "Step": "balancing.step",
    "balance_loss": "balancing.losses",
    "rank_keep": "dispatch.capacity",
    "record_routes": "routing.replay",
    "replay_routes": "routing.replay",
    "route": "routing.scores",
    "shard": "sharding",
}


def __getattr__(name: str) -> Any:
    if name in ("lightning", "megatron", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
