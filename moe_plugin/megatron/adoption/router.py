"""Which router a job gets, ours or Megatron's, and what rules out our balancing on either."""

from typing import Literal

from megatron.core.transformer import TransformerConfig

from moe_plugin.config import MoEConfig
from moe_plugin.config.schedules import ever_positive
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption import translate
from moe_plugin.megatron.compat.versions import HIDES_MTP, graphs_router, mlp_chunks, option, settings_on, trainer_args

RouterChoice = Literal["auto", "ours", "megatron"]

# With these, Megatron's router, dispatcher and experts work as one. `moe_ep_invariant_combine` needs the first.
NEED_STOCK_PARTS = (
    "batch_invariant_mode",
    "moe_megakernel_backend",
    "moe_shortcut_connection",
    "moe_virtual_expert_load_balance",
)


def choose_router(
    options: MoEConfig, config: TransformerConfig, wanted: RouterChoice, *, keep_fusion: bool = False
) -> Literal["ours", "megatron"]:
    """`auto` takes ours, unless the job has a reason to keep Megatron's and `options` allow that."""
    if obstacles := against_balancing(options, config):
        raise ConfigError(f"Our balancing cannot honour Megatron's {obstacles[0]}; turn that off.")
    refuse_unread_bias(options, config)
    options.require(
        "num_groups",
        options.num_groups == options.group_top_k or not translate.is_sinkhorn(config),
        "would limit nothing under Megatron's sinkhorn; drop it, or set moe_router_load_balancing_type=none.",
    )
    against_ours, needs_ours = against_our_router(config), needs_our_router(options, config)
    if wanted == "ours" and against_ours:
        raise ConfigError(f"Our router cannot honour Megatron's {against_ours[0]}; turn that off, or keep Megatron's.")
    if wanted == "megatron" and needs_ours:
        raise ConfigError(f"Megatron's router cannot honour {needs_ours[0]}; drop that, or take our router.")
    if against_ours and needs_ours:
        raise ConfigError(
            f"Our router cannot honour Megatron's {against_ours[0]}, and Megatron's cannot honour {needs_ours[0]}; "
            "drop one of the two."
        )
    if wanted != "auto":
        return wanted
    return "megatron" if against_ours or (reasons_to_keep(config, keep_fusion) and not needs_ours) else "ours"


def refuse_unread_bias(options: MoEConfig, config: TransformerConfig) -> None:
    """Routers repeat this in each forward, since a callback can turn the bias on after they were built."""
    if options.bias.in_use and (kind := translate.own_selection(config)):
        raise ConfigError(
            f"The selection bias would be a second way to balance the selection, beside Megatron's {kind}; drop the "
            "bias, or set moe_router_load_balancing_type=none."
        )


def reasons_to_keep(config: TransformerConfig, keep_fusion: bool) -> list[str]:
    """What the job has tuned in Megatron's router, though ours could run."""
    reasons = {
        "fusion": keep_fusion and config.moe_router_fusion,
        "CUDA graph": graphs_router(config),
        "quantile estimator": translate.own_selection(config) == "quantile_balancing",  # Ours would select twice.
    }
    return [reason for reason, applies in reasons.items() if applies]


def against_our_router(config: TransformerConfig) -> list[str]:
    obstacles = settings_on(config, NEED_STOCK_PARTS)
    # Stock lets only sinkhorn jobs normalise a single weight, which our options refuse. Their hash layers then do so.
    single = translate.is_sinkhorn(config) and config.moe_router_topk == 1
    if single and option(config, "moe_num_hash_layers") and translate.selection_by_flags(config)["normalize"]:
        obstacles.append("moe_num_hash_layers with a softmax over one expert")
    return obstacles


def needs_our_router(options: MoEConfig, config: TransformerConfig) -> list[str]:
    """The options that Megatron's router would ignore."""
    theirs = translate.selection_of(config) | {"group_score_k": None}
    needs = [f"{name}={getattr(options, name)}" for name in theirs if getattr(options, name) != theirs[name]]
    if options.scales.routed != translate.routed_scale_of(config):
        needs.append(f"a routed scale of {options.scales.routed:g}")
    if options.linear_bias and not config.add_bias_linear:
        needs.append("linear_bias without add_bias_linear")
    if options.bias.in_use and config.moe_router_score_function == "softmax":
        needs.append("a selection bias under softmax, which it ignores")
    return needs


def against_balancing(options: MoEConfig, config: TransformerConfig) -> list[str]:
    """The settings that need the whole stock layer."""
    obstacles = []
    # `moe_training_matches_inference` needs this, and Megatron reads `use_inference_optimized_layers` nowhere.
    if option(config, "transformer_impl") == "inference_optimized":
        obstacles.append("transformer_impl=inference_optimized")
    if "exact_global" in options.loss_terms and graphs_router(config):
        obstacles.append(
            "cuda_graph_impl over the router, whose replays would take exact_global's prepass for training"
        )
    has_loss = options.balance.losses or ever_positive(options.z_loss_coeff)
    if has_loss and HIDES_MTP:
        obstacles += settings_on(config, ("mtp_use_repeated_layer",))
    if {loss.scope for loss in options.balance.losses} & {"instance", "microbatch"}:
        obstacles += settings_on(config, ("dynamic_context_parallel", "hybrid_context_parallel"))
    return obstacles


def keeps_whole_samples(config: TransformerConfig) -> bool:
    """Stock's `seq_aux_loss` takes a packed sample for one sequence, and a job of its trainer keeps that.

    So does a layer that is called in chunks, since nothing tells it where in the pack a chunk lies.
    """
    keeps_stocks_loss = trainer_args() is not None and "seq_aux_loss" in config.moe_router_load_balancing_type
    return keeps_stocks_loss or mlp_chunks(config) > 1
