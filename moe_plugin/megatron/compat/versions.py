"""Where Megatron-Core's versions differ. Each difference is found from what the installed one offers."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

import megatron.core
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from moe_plugin.errors import ConfigError


def accepts(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def option(config: Any, name: str) -> Any:
    """A setting's value, or None in a version that lacks it."""
    return getattr(config, name, None)


def settings_on(config: Any, names: tuple[str, ...]) -> list[str]:
    return [f"{name}={option(config, name)}" for name in names if option(config, name)]


def mlp_chunks(config: TransformerConfig) -> int:
    """How often a layer is called for each training microbatch, each time with one chunk of every sequence."""
    return option(config, "mlp_chunks_for_training") or 1


def graphed_modules(config: TransformerConfig) -> list[str]:
    """The names of the parts that CUDA graphs capture; "full" for whole layers."""
    if option(config, "cuda_graph_impl") in (None, "none"):
        return []
    if config.cuda_graph_impl == "full_iteration":  # Before 0.18 that was a scope of the local implementation.
        return ["full_iteration"]
    parts = option(config, "cuda_graph_modules") or option(config, "cuda_graph_scope") or "full"
    return parts.split(",") if isinstance(parts, str) else [getattr(part, "name", part) for part in parts]


def graphs_router(config: TransformerConfig) -> bool:
    """Whether a CUDA graph holds the router. A replayed graph runs none of the Python that counts routes."""
    return any(part.startswith(("moe", "full")) for part in graphed_modules(config))


def wraps_whole_steps(config: TransformerConfig) -> bool:
    """Whether the trainer replays a whole step from one graph, or may run a step's microbatches twice."""
    return "full_iteration" in graphed_modules(config) or may_rerun(config)


def may_rerun(config: TransformerConfig) -> bool:
    return option(config, "moe_expert_rank_capacity_factor") is not None


def has_contiguous_context(config: TransformerConfig) -> bool:
    """Whether a context rank holds one run of a pack, as in `HybridModel` it can, and not part of each document."""
    return type(config).__name__ == "MoELayerConfig" and config.linear_cp_layout == "contiguous"


def cuts_whole_packs() -> bool:
    """Whether the trainer cuts a pack over context ranks as it does one sequence, and not document by document."""
    args = trainer_args()
    per_document = option(args, "sft") or option(args, "sequence_packing_scheduler")
    return bool(option(args, "dataloader_inter_document_masking")) and not per_document


def is_newer_than_tested() -> bool:
    return _RELEASE > NEWEST_TESTED


def has_trainer() -> bool:
    """0.17 to 0.20 ship one too, without the callbacks, datasets and losses that the launcher relies on."""
    return _RELEASE >= (0, 21) and importlib.util.find_spec("megatron.training") is not None


def require_trainer() -> None:
    if not has_trainer():
        raise ConfigError(
            f"This needs the trainer that comes with Megatron-Core 0.21 (Python 3.12), and {megatron.core.__version__} "
            "is installed; upgrade it, or name the job's script, as in moe-plugin launch pretrain_gpt.py FLAGS."
        )


def trainer_args() -> Any:
    """The command line of Megatron's own trainer, if it is the caller. It has the optimizer and checkpoint flags."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


def trainer_iteration() -> int | None:
    """The optimizer steps that Megatron's own trainer has taken, resumed ones included, if it is the caller."""
    variables = sys.modules.get("megatron.training.global_vars")
    # Versions with a train state still have `curr_iteration`, but leave it at 0.
    if (state := getattr(variables, "_GLOBAL_TRAIN_STATE", None)) is not None:
        return state.iteration
    return option(trainer_args(), "curr_iteration")


def trainer_writers() -> tuple[Any, Any]:
    """The TensorBoard writer and the W&B module of Megatron's own trainer, on the rank that has them."""
    variables = sys.modules.get("megatron.training.global_vars")
    return getattr(variables, "_GLOBAL_TENSORBOARD_WRITER", None), getattr(variables, "_GLOBAL_WANDB_WRITER", None)


def track_loss(name: str, value: Tensor, layer_number: int, layers: int) -> None:
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        moe_utils.get_moe_metrics_tracker().record(name, value, layer_number, layers)
    else:
        moe_utils.save_to_aux_losses_tracker(name, value, layer_number, layers)


NEWEST_TESTED = (0, 21)
_RELEASE = tuple(int(part) for part in megatron.core.__version__.split(".")[:2])
# A fault that no signature shows. Before 0.19, per-token loss weighs the router's losses by one shard's tokens.
PER_TOKEN_WEIGHS_SHARD = _RELEASE < (0, 19)
# On a stage without MoE layers, 0.16 leaves no room for multi-token prediction's in the loss tracker.
TRACKER_COUNTS_MTP = _RELEASE >= (0, 17)
# 0.16's multi-token prediction divides by zero in a microbatch whose labels are all masked. 0.21's does not.
MTP_ALLOWS_NO_LABELS = _RELEASE >= (0, 21)
# 0.17 tells its own class that it serves multi-token prediction, but no subclass.
HIDES_MTP = _RELEASE == (0, 17)
# Before recompute had a module of its own, its block method gave the padding mask to the recomputed layers alone.
BLOCK_RECOMPUTE_KEEPS_PADDING = importlib.util.find_spec("megatron.core.recompute") is not None
# The flex dispatcher of 0.21 takes the experts `[T,K]` as well as a boolean map.
FLEX_TAKES_INDICES = _RELEASE >= (0, 21)
# Older versions give the packed sequence's boundaries to attention alone.
MOE_SEES_PACKING = accepts(MoELayer.forward, "packed_seq_params")
# 0.16's fused SwiGLU ignores activation_func_clamp_value.
FUSED_SWIGLU_CLAMPS = accepts(weighted_bias_swiglu_impl, "clamp_value")
