"""Where Megatron-Core's versions differ. Each difference is found from what the installed one offers."""

import inspect
from collections.abc import Callable
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer


def accepts(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def option(config: TransformerConfig, name: str) -> Any:
    """A setting's value, or None in a version that lacks it."""
    return getattr(config, name, None)


def graphed_modules(config: TransformerConfig) -> list[str]:
    """The names of the parts that CUDA graphs capture; "full" for whole layers."""
    if option(config, "cuda_graph_impl") in (None, "none"):
        return []
    parts = option(config, "cuda_graph_modules") or option(config, "cuda_graph_scope") or "full"
    return parts.split(",") if isinstance(parts, str) else [getattr(part, "name", part) for part in parts]


# Older versions give the packed sequence's boundaries to attention alone.
MOE_SEES_PACKING = accepts(MoELayer.forward, "packed_seq_params")
