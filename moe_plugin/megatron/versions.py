"""Where Megatron-Core's versions differ. Each difference is found from what the installed one offers."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor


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


def has_contiguous_context(config: TransformerConfig) -> bool:
    """Whether a context rank holds one run of a pack, as in `HybridModel` it can, and not part of each document."""
    return type(config).__name__ == "MoELayerConfig" and config.linear_cp_layout == "contiguous"


def trainer_iteration() -> int | None:
    """The optimizer steps that Megatron's own trainer has taken, resumed ones included, if it is the caller."""
    variables = sys.modules.get("megatron.training.global_vars")
    # Versions with a train state still have `curr_iteration`, but leave it at 0.
    if (state := getattr(variables, "_GLOBAL_TRAIN_STATE", None)) is not None:
        return state.iteration
    return getattr(getattr(variables, "_GLOBAL_ARGS", None), "curr_iteration", None)


def trainer_writers() -> tuple[Any, Any]:
    """The TensorBoard writer and the W&B module of Megatron's own trainer, on the rank that has them."""
    variables = sys.modules.get("megatron.training.global_vars")
    return getattr(variables, "_GLOBAL_TENSORBOARD_WRITER", None), getattr(variables, "_GLOBAL_WANDB_WRITER", None)


def track_loss(name: str, value: Tensor, layer_number: int, layers: int) -> None:
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        moe_utils.get_moe_metrics_tracker().record(name, value, layer_number, layers)
    else:
        moe_utils.save_to_aux_losses_tracker(name, value, layer_number, layers)


# On a stage without MoE layers, older versions leave no room for multi-token prediction's in the loss tracker.
TRACKER_COUNTS_MTP = hasattr(moe_utils, "get_moe_metrics_tracker")
# Before recompute had a module of its own, its block method gave the padding mask to the recomputed layers alone.
BLOCK_RECOMPUTE_KEEPS_PADDING = importlib.util.find_spec("megatron.core.recompute") is not None
# Older versions give the packed sequence's boundaries to attention alone.
MOE_SEES_PACKING = accepts(MoELayer.forward, "packed_seq_params")
