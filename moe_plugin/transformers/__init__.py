"""Our experts, balancing and monitor on the MoE models of Hugging Face transformers, which must be installed."""

import importlib
from typing import TYPE_CHECKING, Any

from moe_plugin.transformers.attachment import attach, detach
from moe_plugin.transformers.pretrained import load_pretrained, save_pretrained

if TYPE_CHECKING:
    from moe_plugin.transformers.trainer import BalancingCallback

__all__ = ["BalancingCallback", "attach", "detach", "load_pretrained", "save_pretrained"]


def __getattr__(name: str) -> Any:
    if name != "BalancingCallback":  # Imported on first use, since it loads transformers' `Trainer` and accelerate.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.trainer").BalancingCallback
