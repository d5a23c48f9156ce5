"""What the router does: counters on the device, metrics from counters, the alarm and the files."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_plugin.diagnostics.files import Finding, Layer, RoutingRecord, read_routing
    from moe_plugin.diagnostics.interval import Interval
    from moe_plugin.diagnostics.monitor import Monitor
    from moe_plugin.diagnostics.options import Monitoring, Thresholds

__all__ = ["Finding", "Interval", "Layer", "Monitor", "Monitoring", "RoutingRecord", "Thresholds", "read_routing"]

# Imported on first use, so that reading a run's files does not wait for PyTorch.
_MODULES = {
    "Finding": "files",
    "Interval": "interval",
    "Layer": "files",
    "Monitor": "monitor",
    "Monitoring": "options",
    "RoutingRecord": "files",
    "Thresholds": "options",
    "read_routing": "files",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
