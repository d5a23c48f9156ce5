"""Megatron models under a Lightning `Trainer`, and balancing callbacks for any `Trainer`."""

import importlib
from typing import TYPE_CHECKING, Any

from moe_plugin.lightning.callbacks import ExpertBiasUpdate, LoadBalancing
from moe_plugin.lightning.monitor import RoutingMonitor
from moe_plugin.lightning.window import WindowLoader

if TYPE_CHECKING:
    from moe_plugin.lightning.expert_parallel import ExpertParallelStrategy
    from moe_plugin.lightning.module import GPTModule
    from moe_plugin.lightning.strategy import MegatronStrategy

__all__ = [
    "ExpertBiasUpdate",
    "ExpertParallelStrategy",
    "GPTModule",
    "LoadBalancing",
    "MegatronStrategy",
    "RoutingMonitor",
    "WindowLoader",
]

# Imported on first use, so that the callbacks alone do not load Megatron.
_MODULES = {"ExpertParallelStrategy": "expert_parallel", "GPTModule": "module", "MegatronStrategy": "strategy"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
