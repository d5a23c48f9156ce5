"""Which of our parts can honour a Megatron config. Nothing is ignored: a part gives way under `auto`, or is refused."""

import dataclasses
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from moe_plugin.config import MoEConfig
from moe_plugin.config.schedules import ever_positive
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption import translate
from moe_plugin.megatron.adoption.experts import has_engine_experts, reason_to_keep_engine
from moe_plugin.megatron.adoption.review import warn_of_unreviewed
from moe_plugin.megatron.checkpoint.warnings import warn_of_lost_bias, warn_of_unloadable_optimizer
from moe_plugin.megatron.compat.versions import HIDES_MTP, graphs_router, option, trainer_args
from moe_plugin.notices import log_once, warn_once

STOCK_EXPERTS = ("megatron", "transformer_engine")

# Megatron settings that, when on, rule out our router, our dispatchers or our experts.
_AGAINST_ROUTER = (
    "batch_invariant_mode",
    "init_model_with_meta_device",
    "moe_enable_routing_replay",
    "moe_megakernel_backend",
    "moe_num_hash_layers",
    "moe_router_force_biased",
    "moe_shortcut_connection",
    "moe_training_matches_inference",
    "moe_virtual_expert_load_balance",
    "use_inference_optimized_layers",
)
_AGAINST_BOTH = ("moe_latent_size", "moe_paged_stash")
_SPLIT_BACKWARD = ("overlap_dispatch_backward_with_experts_wgrad", "overlap_moe_expert_parallel_comm")
_AGAINST_DISPATCHERS = (
    *_AGAINST_BOTH,
    *_SPLIT_BACKWARD,
    "moe_ep_invariant_combine",
    "moe_expert_capacity_factor",
    "moe_expert_rank_capacity_factor",
    "moe_pad_experts_for_cuda_graph_inference",
    "moe_router_padding_for_quantization",
)
_AGAINST_EXPERTS = (
    *_AGAINST_BOTH,
    "add_bias_linear",
    "fp4",
    "fp8",
    "moe_apply_probs_on_input",
    "moe_mlp_glu_interleave_size",
    "moe_ncclep_zero_copy",
    "moe_single_grouped_weight",
    "quant_recipe",
    "use_kitchen",
)
# Settings that only tune how a stock part computes, and so lapse with it.
_TUNING_ROUTER = ("moe_router_aux_loss_fusion", "moe_router_fusion")
_TUNING_DISPATCHERS = ("moe_permute_fusion",)
_TUNING_EXPERTS = ("activation_func_fp8_input_store", "moe_use_grouped_tensor", "use_transformer_engine_op_fuser")
_MEGATRON_NAMES = {
    "hidden_size": "hidden_size",
    "expert_width": "moe_ffn_hidden_size",
    "num_experts": "num_moe_experts",
    "top_k": "moe_router_topk",
    "shared_width": "moe_shared_expert_intermediate_size",
    "shared_gate": "moe_shared_expert_gate",
}


def resolve(options: MoEConfig, config: TransformerConfig, engine: bool | None = None) -> MoEConfig:
    """`options`, with `auto` replaced by `megatron` wherever a setting of `config` needs the stock part.

    With `engine`, stock's experts are Transformer Engine's grouped ones, which stay unless ours measured faster.
    By default that is judged from the flags.
    """
    warn_of_unreviewed(config)
    options = _with_megatrons_activation(options, config)
    _check_shape(options, config)
    if obstacles := against_router(options, config):
        raise ConfigError(f"Our router cannot honour Megatron's {obstacles[0]}; turn that off.")
    _note_superseded(options, config)
    warn_of_lost_bias(options)
    warn_of_unloadable_optimizer()
    if options.capacity.overflow == "lend" and (obstacles := against_dispatchers(config) + against_experts(config)):
        raise ConfigError(
            f"capacity.overflow=lend needs our dispatcher and experts, which cannot honour Megatron's {obstacles[0]}; "
            "turn that off, or set capacity.overflow=drop."
        )
    if (obstacles := against_dispatchers(config)) and options.capacity.policy != "dropless":
        raise ConfigError(
            f"capacity.policy={options.capacity.policy} needs one of our dispatchers, and they cannot honour "
            f"Megatron's {obstacles[0]}; turn that off, or set capacity.policy=dropless."
        )
    dispatcher = give_way("dispatcher", options.dispatcher, obstacles)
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
    _note_lapsed("router", _settings_on(config, _TUNING_ROUTER))
    if dispatcher != "megatron":
        _note_lapsed("dispatcher", _settings_on(config, _TUNING_DISPATCHERS))
    if experts not in STOCK_EXPERTS:
        recomputed = config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules
        _note_lapsed("experts", _settings_on(config, _TUNING_EXPERTS) + ["recompute_modules=moe_act"] * recomputed)
    return dataclasses.replace(options, dispatcher=dispatcher, experts=experts)


def against_router(options: MoEConfig, config: TransformerConfig) -> list[str]:
    """The settings that need Megatron's router. Like the two lists below, it covers the flags of Megatron's trainer."""
    args, obstacles = trainer_args(), _settings_on(config, _AGAINST_ROUTER)
    if option(config, "transformer_impl") == "inference_optimized":
        obstacles.append("transformer_impl=inference_optimized")
    if graphs_router(config):
        obstacles.append("cuda_graph_impl over the router")
    has_loss = options.balance.losses or ever_positive(options.z_loss_coeff)
    if has_loss and (option(config, "mlp_chunks_for_training") or 1) > 1:
        obstacles.append("mlp_chunks_for_training, under which each chunk would add a whole balance loss or z-loss")
    if has_loss and HIDES_MTP:
        obstacles += _settings_on(config, ("mtp_use_repeated_layer",))
    if {loss.scope for loss in options.balance.losses} & {"instance", "microbatch"}:
        obstacles += _settings_on(config, ("dynamic_context_parallel", "hybrid_context_parallel"))
    by_document = any(loss.scope == "instance" for loss in options.balance.losses) and not keeps_whole_samples(config)
    if by_document and config.context_parallel_size > 1 and option(args, "dataloader_inter_document_masking"):
        obstacles.append("dataloader_inter_document_masking, which cuts documents unevenly over context ranks")
    if options.bias.moves:
        obstacles += _settings_on(config, ("freeze_base_model_for_mtp",)) + _settings_on(args, ("freeze_all_layers",))
        if config.fp16 and args is not None:
            obstacles.append("fp16 with a moving bias, as the trainer does not tell a layer of skipped steps")
    # These look for Megatron's own router, and would record nothing.
    obstacles += _settings_on(args, ("moe_routing_trace_path",))
    obstacles += [f"tensor_metrics={name}" for name in option(args, "tensor_metrics") or () if "-router-" in name]
    return obstacles


def keeps_whole_samples(config: TransformerConfig) -> bool:
    """Stock's `seq_aux_loss` takes a packed sample for one sequence, and a job of its trainer keeps that."""
    return trainer_args() is not None and "seq_aux_loss" in config.moe_router_load_balancing_type


def against_dispatchers(config: TransformerConfig) -> list[str]:
    obstacles = _settings_on(config, _AGAINST_DISPATCHERS)
    return obstacles + ["moe_token_dispatcher_type=flex"] * (config.moe_token_dispatcher_type == "flex")


def against_experts(config: TransformerConfig) -> list[str]:
    obstacles = _settings_on(config, _AGAINST_EXPERTS)
    if translate.activation_of(config) is None:
        function = f"activation_func={getattr(config.activation_func, '__name__', 'custom')}"
        obstacles.append(
            " with ".join([function, *_settings_on(config, tuple(translate.ACTIVATION_SETTINGS.values()))])
        )
    if (option(config, "expert_gtp_weight_remat_size") or 1) > 1:
        obstacles.append("expert_gtp_weight_remat_size")
    if config.fine_grained_activation_offloading:
        offloaded = [part for part in config.offload_modules if part in ("expert_fc1", "fused_group_mlp", "moe_act")]
        obstacles += [f"offload_modules={part}" for part in offloaded]
    args = trainer_args()
    if option(args, "use_megatron_fsdp"):  # It then gathers weights for backward in hooks on the linear modules.
        obstacles += [f"use_megatron_fsdp with {setting}" for setting in _settings_on(config, _SPLIT_BACKWARD)]
    # This reads the arguments of the linear modules, which our experts never call.
    return obstacles + _settings_on(args, ("save_tokens_per_expert_interval",))


def give_way(key: str, chosen: str, obstacles: list[str]) -> str:
    if not obstacles or chosen in STOCK_EXPERTS:
        return chosen
    if chosen != "auto":
        raise ConfigError(
            f"{key}={chosen} cannot honour Megatron's {obstacles[0]}; change that, or set {key}=megatron."
        )
    warn_once(f"{key}=auto takes megatron: ours cannot honour {', '.join(obstacles)}.")
    return "megatron"


def _note_lapsed(part: str, settings: list[str]) -> None:
    for setting in settings:
        log_once(f"Megatron's {setting} has no effect on our {part}.")


def _settings_on(config: Any, names: tuple[str, ...]) -> list[str]:
    return [f"{name}={option(config, name)}" for name in names if option(config, name)]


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


def _note_superseded(options: MoEConfig, config: TransformerConfig) -> None:
    """Our options decide the mathematics. Say so where the job asked Megatron for something else."""
    selection, scale = translate.selection_of(config), config.moe_router_topk_scaling_factor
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
        "moe_router_topk_scaling_factor": scale and scale != options.scales.routed,
        "moe_aux_loss_coeff": theirs and theirs != ours,
        "moe_z_loss_coeff": config.moe_z_loss_coeff and translate.z_loss_of(config) != options.z_loss_coeff,
        "moe_router_enable_expert_bias": config.moe_router_enable_expert_bias
        and translate.bias_of(config) != options.bias,
    }
    if names := [name for name, differs in superseded.items() if differs]:
        warn_once(f"The MoEConfig takes the place of Megatron's {', '.join(names)}.")


def against_monitor(config: TransformerConfig, stock_router: bool) -> list[str]:
    """The settings under which `RoutingWatch` would count nothing, or the wrong routes."""
    # The overlapped schedule never calls the model's forward.
    obstacles = _settings_on(config, ("overlap_moe_expert_parallel_comm",))
    obstacles += ["cuda_graph_impl over the router"] * graphs_router(config)
    beyond_top_k = config.moe_router_load_balancing_type in ("sinkhorn", "quantile_balancing") or _settings_on(
        config, ("moe_num_hash_layers", "moe_enable_routing_replay")
    )
    if stock_router and beyond_top_k and config.moe_expert_capacity_factor is not None:
        obstacles.append("moe_expert_capacity_factor, which shows the requested routes of top-k routing only")
    return obstacles
