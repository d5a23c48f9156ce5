"""Which of our parts can honour a Megatron config. Nothing is ignored: a part gives way under `auto`, or is refused."""

import dataclasses

import torch
from megatron.core.transformer import TransformerConfig

from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption import translate
from moe_plugin.megatron.adoption.experts import has_engine_experts, offloaded_parts, reason_to_keep_engine
from moe_plugin.megatron.adoption.review import warn_of_unreviewed
from moe_plugin.megatron.adoption.router import NEED_STOCK_PARTS, RouterChoice, choose_router
from moe_plugin.megatron.adoption.warnings import warn_of_lost_bias, warn_of_unloadable_optimizer
from moe_plugin.megatron.compat.dispatchers import needs_indices
from moe_plugin.megatron.compat.versions import (
    FLEX_TAKES_INDICES,
    graphed_modules,
    graphs_router,
    mlp_chunks,
    option,
    settings_on,
    trainer_args,
)
from moe_plugin.notices import log_once, warn_once

STOCK_EXPERTS = ("megatron", "transformer_engine")

# Megatron settings that, when on, rule out our dispatchers or our experts.
_AGAINST_BOTH = (*NEED_STOCK_PARTS, "moe_paged_stash")
_SPLIT_BACKWARD = ("overlap_dispatch_backward_with_experts_wgrad", "overlap_moe_expert_parallel_comm")
_AGAINST_DISPATCHERS = (
    *_AGAINST_BOTH,
    *_SPLIT_BACKWARD,
    "moe_expert_capacity_factor",
    "moe_expert_rank_capacity_factor",
)
_AGAINST_EXPERTS = (
    *_AGAINST_BOTH,
    "fp4",
    "fp8",
    "moe_mlp_glu_interleave_size",
    "moe_ncclep_zero_copy",
    "moe_single_grouped_bias",
    "moe_single_grouped_weight",
    "quant_recipe",
    "use_kitchen",
)
# Megatron's own capacities, and the settings with which its dispatchers count on K routes from every token.
_AGAINST_CAPACITY = (
    "batch_invariant_mode",
    "moe_expert_capacity_factor",
    "moe_expert_rank_capacity_factor",
    "moe_megakernel_backend",
    "moe_virtual_expert_load_balance",
)
# Settings that only tune how a stock part computes, and so lapse with it.
_TUNING_ROUTER = ("moe_router_aux_loss_fusion", "moe_router_fusion")
_TUNING_DISPATCHERS = (
    "moe_pad_experts_for_cuda_graph_inference",  # Only generation reads it, to fix shapes without dropping a route.
    "moe_permute_fusion",
    "moe_router_padding_for_quantization",  # Stock's experts then pad their rows themselves.
)
_TUNING_EXPERTS = ("activation_func_fp8_input_store", "moe_use_grouped_tensor", "use_transformer_engine_op_fuser")
_MEGATRON_NAMES = {
    "hidden_size": "hidden_size",
    "expert_width": "moe_ffn_hidden_size",
    "num_experts": "num_moe_experts",
    "top_k": "moe_router_topk",
    "shared_width": "moe_shared_expert_intermediate_size",
    "shared_gate": "moe_shared_expert_gate",
}


def resolve(
    options: MoEConfig, config: TransformerConfig, engine: bool | None = None, router: RouterChoice = "ours"
) -> MoEConfig:
    """`options`, with `auto` replaced by `megatron` wherever a setting of `config` needs the stock part.

    With `engine`, stock's experts are Transformer Engine's grouped ones, which stay unless ours measured faster.
    By default that is judged from the flags.
    """
    warn_of_unreviewed(config)
    options = _with_megatrons_additions(_with_megatrons_activation(options, config), config)
    _check_shape(options, config)
    router = choose_router(options, config, router)
    _note_superseded(options, config)
    warn_of_lost_bias(options)
    warn_of_unloadable_optimizer()
    if options.capacity.overflow == "lend" and (obstacles := against_dispatchers(config) + against_experts(config)):
        raise ConfigError(
            f"needs our dispatcher and experts, which cannot honour Megatron's {obstacles[0]}; "
            "turn that off, or set <section>capacity.overflow=drop.",
            "capacity.overflow",
            "lend",
            quoted=False,
        )
    dispatcher = give_way("dispatcher", options.dispatcher, against_dispatchers(config))
    if dispatcher == "megatron" and options.capacity.policy != "dropless" and (obstacles := against_capacity(config)):
        raise ConfigError(
            f"cannot honour Megatron's {obstacles[0]}; turn that off, or set <section>capacity.policy=dropless.",
            "capacity.policy",
            options.capacity.policy,
            quoted=False,
        )
    if options.capacity.policy != "dropless" and (chunks := mlp_chunks(config)) > 1:
        warn_once(
            f"Under mlp_chunks_for_training={chunks}, each chunk gets the budget of all capacity.max_tokens, so in "
            f"training capacity.factor={options.capacity.factor:g} acts as {options.capacity.factor * chunks:g}. "
            "Lower it, or turn the chunks off."
        )
    experts = give_way("experts", options.experts, against_experts(config))
    engine = torch.cuda.is_available() and has_engine_experts(config) if engine is None else engine
    if engine and experts == "auto" and (reason := reason_to_keep_engine(options, config)):
        log_once(f"experts=auto keeps Transformer Engine's grouped experts, since {reason}.")
        experts = "megatron"
    if dispatcher == "megatron" and config.moe_shared_expert_overlap and options.scales.shared != 1:
        raise ConfigError(
            "merge scales the shared expert, which Megatron's dispatcher adds unscaled under "
            "moe_shared_expert_overlap; turn that off, or use one of our dispatchers."
        )
    if translate.is_sinkhorn(config) and config.moe_router_enable_expert_bias:
        log_once("Sinkhorn never reads the bias of moe_router_enable_expert_bias, so it is saved and no longer moved.")
    if router == "ours":
        _note_lapsed("router", settings_on(config, _TUNING_ROUTER))
    if dispatcher != "megatron":
        _note_lapsed("dispatcher", settings_on(config, _TUNING_DISPATCHERS))
    if experts not in STOCK_EXPERTS:
        recomputed = config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules
        saving = ["recompute_modules=moe_act"] * recomputed + [f"offload_modules={p}" for p in offloaded_parts(config)]
        _note_lapsed("experts", settings_on(config, _TUNING_EXPERTS) + saving)
    return dataclasses.replace(options, dispatcher=dispatcher, experts=experts)


def against_capacity(config: TransformerConfig) -> list[str]:
    """The settings under which our capacity cannot go before Megatron's dispatcher."""
    obstacles = settings_on(config, _AGAINST_CAPACITY)
    beyond_router = set(graphed_modules(config)) & {"moe_preprocess", "moe", "full", "full_iteration"}
    local = option(config, "cuda_graph_impl") == "local" and graphs_router(config)  # Its router graph holds that too.
    if config.moe_token_dispatcher_type == "alltoall" and (beyond_router or local):
        obstacles.append("cuda_graph_impl over the alltoall dispatcher, which then needs a fixed number of routes")
    if needs_indices(config) and not FLEX_TAKES_INDICES:
        obstacles.append("moe_flex_dispatcher_backend=ncclep, which in this version sends K routes of every token")
    return obstacles


def against_dispatchers(config: TransformerConfig) -> list[str]:
    obstacles = settings_on(config, _AGAINST_DISPATCHERS) + ["cuda_graph_impl over the router"] * graphs_router(config)
    return obstacles + ["moe_token_dispatcher_type=flex"] * (config.moe_token_dispatcher_type == "flex")


def against_experts(config: TransformerConfig) -> list[str]:
    obstacles = settings_on(config, _AGAINST_EXPERTS)
    if set(graphed_modules(config)) & {"moe", "full", "full_iteration"}:
        obstacles.append("cuda_graph_impl over the experts")
    if translate.activation_of(config) is None:
        function = f"activation_func={getattr(config.activation_func, '__name__', 'custom')}"
        obstacles.append(" with ".join([function, *settings_on(config, tuple(translate.ACTIVATION_SETTINGS.values()))]))
    if (option(config, "expert_gtp_weight_remat_size") or 1) > 1:
        obstacles.append("expert_gtp_weight_remat_size")
    if option(trainer_args(), "use_megatron_fsdp"):  # It gathers weights for backward in hooks on the linear modules.
        obstacles += [f"use_megatron_fsdp with {setting}" for setting in settings_on(config, _SPLIT_BACKWARD)]
    return obstacles


def give_way(key: str, chosen: str, obstacles: list[str]) -> str:
    if not obstacles or chosen in STOCK_EXPERTS:
        return chosen
    if chosen != "auto":
        raise ConfigError(
            f"cannot honour Megatron's {obstacles[0]}; change that, or set <section>{key}=megatron.",
            key,
            chosen,
            quoted=False,
        )
    warn_once(f"{key}=auto takes megatron: ours cannot honour {', '.join(obstacles)}.")
    return "megatron"


def _note_lapsed(part: str, settings: list[str]) -> None:
    for setting in settings:
        log_once(f"Megatron's {setting} has no effect on our {part}.")


def _check_shape(options: MoEConfig, config: TransformerConfig) -> None:
    for name, theirs in translate.shape_of(config).items():
        fix = f"differs from Megatron's {_MEGATRON_NAMES[name]}={theirs}; make them equal."
        options.require(name, getattr(options, name) == theirs, fix)
    for name, theirs in (translate.activation_of(config) or {}).items():
        source = translate.ACTIVATION_SETTINGS.get(name, "activation_func and gated_linear_unit")
        fix = f"differs from the {theirs} of Megatron's {source}; make them equal."
        options.require(name, getattr(options, name) == theirs, fix)


def _with_megatrons_activation(options: MoEConfig, config: TransformerConfig) -> MoEConfig:
    """Options that release 0.1 could express need not repeat an activation that it could not."""
    theirs = translate.activation_of(config)
    if theirs is None or options.activation_text != options.activation or options.activation == "quick_geglu":
        return options
    newer = theirs["activation"] == "quick_geglu" or any(theirs[name] for name in translate.ACTIVATION_SETTINGS)
    return dataclasses.replace(options, **theirs) if newer else options


def _with_megatrons_additions(options: MoEConfig, config: TransformerConfig) -> MoEConfig:
    """Nor need they repeat its biases and latent projections. They may add a bias or a norm, but not a width."""
    options.require(
        "latent_size",
        options.latent_size in (None, config.moe_latent_size),
        f"differs from Megatron's moe_latent_size={config.moe_latent_size}; make them equal.",
    )
    options.require(
        "hash_vocab_size",
        options.hash_vocab_size is None,
        "is not an option in Megatron, where only HybridModel has hash layers; leave it out, and use its "
        "moe_num_hash_layers.",
    )
    options.require(
        "linear_bias",
        config.add_bias_linear
        or not options.linear_bias
        or not (options.shared_width or (config.expert_tensor_parallel_size or 1) > 1),
        "is refused by Megatron beside a shared expert or expert-tensor parallelism; drop one of the two.",
    )
    theirs = translate.additions_of(config)
    return dataclasses.replace(
        options, **{k: v for k, v in theirs.items() if getattr(options, k) == getattr(MoEConfig, k)}
    )


def _note_superseded(options: MoEConfig, config: TransformerConfig) -> None:
    """Our options decide the mathematics. Say so where the job asked Megatron for something else."""
    selection, scale = translate.selection_of(config), translate.routed_scale_of(config)
    ours, theirs = (
        {loss.scope: loss.coeff for loss in balance.losses}
        for balance in (options.balance, translate.balance_of(config))
    )
    chose_score = config.moe_router_score_function != "softmax" or config.moe_router_pre_softmax
    superseded = {
        "moe_router_score_function": chose_score
        and any(getattr(options, k) != selection[k] for k in ("score", "normalize")),
        "moe_router_group_topk": config.moe_router_group_topk
        and any(getattr(options, key) != selection[key] for key in ("num_groups", "group_top_k")),
        "moe_router_topk_scaling_factor": config.moe_router_topk_scaling_factor and scale != options.scales.routed,
        "moe_aux_loss_coeff": theirs and theirs != ours,
        "moe_z_loss_coeff": config.moe_z_loss_coeff and translate.z_loss_of(config) != options.z_loss_coeff,
        "moe_router_enable_expert_bias": config.moe_router_enable_expert_bias
        and translate.bias_of(config) != options.bias,
        "quantile_balancing": translate.has_our_quantile_rule(config) and translate.bias_of(config) != options.bias,
    }
    if names := [name for name, differs in superseded.items() if differs]:
        warn_once(f"The MoEConfig takes the place of Megatron's {', '.join(names)}.")
