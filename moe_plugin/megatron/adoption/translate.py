"""Megatron's MoE settings → ours, with the job's mathematics unchanged."""

from typing import Any

import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.activations import quick_gelu, squared_relu
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer import TransformerConfig

from moe_plugin.balancing.quantile import BINS
from moe_plugin.config import Activation, Balance, BalanceLoss, Bias, MoEConfig, Scope
from moe_plugin.config.merge import Scales
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.compat.versions import FUSED_SWIGLU_CLAMPS, PER_TOKEN_WEIGHS_SHARD, option, trainer_args
from moe_plugin.notices import warn_once

SCOPES: dict[str, Scope] = {"aux_loss": "microbatch", "seq_aux_loss": "instance", "global_aux_loss": "online_global"}
SELECTING = ("sinkhorn", "quantile_balancing")  # Megatron's router balances these in its selection, with no loss.
_ACTIVATIONS: dict[tuple[Any, bool], Activation] = {
    (F.silu, True): "swiglu",
    (F.gelu, True): "geglu",
    (F.relu, True): "reglu",
    (fused_bias_geglu.quick_gelu, True): "quick_geglu",  # Megatron has two, and fuses this one.
    (quick_gelu, True): "quick_geglu",
    (F.silu, False): "silu",
    (F.gelu, False): "gelu",
    (F.relu, False): "relu",
    (squared_relu, False): "squared_relu",
}
ACTIVATION_SETTINGS = {
    "activation_clamp": "activation_func_clamp_value",
    "activation_offset": "glu_linear_offset",
    "activation_cap": "activation_func_tanh_clamp_scale",
    "activation_up_cap": "activation_func_tanh_clamp_scale_linear",
}


def config_from_megatron(config: TransformerConfig, **changes: Any) -> MoEConfig:
    """The `MoEConfig` that computes what Megatron's stock layer computes under `config`, apart from `changes`.

    It keeps the job's score, merge and balance strength. Stock's `global_aux_loss` has 1/DP of the true gradient, so
    its coefficient is divided by the data-parallel size. Outside Megatron's own trainer, that takes its process groups.
    """
    if not config.num_moe_experts:
        raise ConfigError("num_moe_experts is not set in Megatron's config, so there is no MoE layer to replace.")
    settings = shape_of(config) | selection_of(config) | additions_of(config)
    settings |= activation_of(config) or {}  # Only stock experts run another one, and they read theirs.
    settings |= {
        "merge": Scales(routed=routed_scale_of(config)),
        "z_loss_coeff": z_loss_of(config),
        "bias": bias_of(config),
    }
    if "balance" not in changes:
        settings["balance"] = balance_of(config)
    return MoEConfig(**settings | changes)


def mathematics_of(config: TransformerConfig) -> dict[str, Any]:
    """The settings from which a job's options are derived, to tell whether two configs give the same."""
    names = [name for name in vars(config) if name.startswith("moe_")]
    names += [
        "add_bias_linear",
        "hidden_size",
        "num_moe_experts",
        "activation_func",
        "gated_linear_unit",
        *ACTIVATION_SETTINGS.values(),
    ]
    return {name: option(config, name) for name in names}


def shape_of(config: TransformerConfig) -> dict[str, Any]:
    return {
        "hidden_size": config.hidden_size,
        "expert_width": config.moe_ffn_hidden_size,
        "num_experts": config.num_moe_experts,
        "top_k": config.moe_router_topk,
        "shared_width": config.moe_shared_expert_intermediate_size or 0,
        "shared_gate": bool(config.moe_shared_expert_intermediate_size and config.moe_shared_expert_gate),
    }


def additions_of(config: TransformerConfig) -> dict[str, Any]:
    """The options for the weights that only some jobs' layers have, if this one has them."""
    additions = {"linear_bias": config.add_bias_linear, "latent_size": config.moe_latent_size}
    if option(config, "moe_use_norm_before_up_proj"):
        additions |= {"latent_norm": True, "latent_norm_eps": config.layernorm_epsilon}
    return {name: value for name, value in additions.items() if value}


def routed_scale_of(config: Any) -> float:
    return 1.0 if is_sinkhorn(config) else option(config, "moe_router_topk_scaling_factor") or 1.0


def selection_of(config: TransformerConfig) -> dict[str, Any]:
    if is_sinkhorn(config):
        score = "sigmoid" if config.moe_router_topk == 1 else "softmax"
        return {"score": score, "normalize": False, "num_groups": 1, "group_top_k": 1}
    return selection_by_flags(config)


def selection_by_flags(config: TransformerConfig) -> dict[str, Any]:
    function, before = config.moe_router_score_function, config.moe_router_pre_softmax
    if function in ("sigmoid", "sqrtsoftplus"):
        score, normalize = function, config.moe_router_topk > 1
    elif function == "softmax":
        score, normalize = ("softmax", False) if before else ("topk_softmax", True)
    else:
        raise ConfigError("is unknown; use softmax, sigmoid or sqrtsoftplus.", "moe_router_score_function", function)
    groups = (config.moe_router_num_groups, config.moe_router_group_topk) if config.moe_router_group_topk else (1, 1)
    return {"score": score, "normalize": normalize, "num_groups": groups[0], "group_top_k": groups[1]}


def hash_layer_beside_sinkhorn(options: MoEConfig, config: TransformerConfig) -> dict[str, Any]:
    """Where `options` hold sinkhorn's own score or scale, a hash layer takes that of the job's flags instead."""
    changes: dict[str, Any] = {}
    sinkhorn, flags = selection_of(config), selection_by_flags(config)
    if (options.score, options.normalize) == (sinkhorn["score"], sinkhorn["normalize"]):
        changes |= {"score": flags["score"], "normalize": flags["normalize"]}
    if options.scales.routed == routed_scale_of(config):
        changes["merge"] = Scales(config.moe_router_topk_scaling_factor or 1.0, options.scales.shared)
    return changes


def activation_of(config: TransformerConfig) -> dict[str, Any] | None:
    """`activation` and its settings, or None if our experts would compute something else than stock's."""
    name = _ACTIVATIONS.get((config.activation_func, config.gated_linear_unit))
    if name is None or (config.activation_func is F.gelu and config.use_te_activation_func):
        return None  # Transformer Engine's GELU is the tanh approximation.
    settings = {key: option(config, theirs) for key, theirs in ACTIVATION_SETTINGS.items()}
    clamp, offset, cap, _ = settings.values()
    # Some of stock's paths ignore a setting. Such a job keeps them, and so keeps its mathematics.
    fused = config.bias_activation_fusion or option(config, "use_transformer_engine_op_fuser")
    if fused and name != "quick_geglu" and (offset or (clamp and not (name == "swiglu" and FUSED_SWIGLU_CLAMPS))):
        return None
    ignoring = config.use_te_activation_func or option(config, "moe_use_legacy_grouped_gemm")
    if (clamp or offset) and (ignoring or not config.gated_linear_unit):
        return None
    return {"activation": "situ_glu" if cap and name == "swiglu" else name} | settings


def megatron_activation(options: MoEConfig) -> dict[str, Any]:
    """The inverse: the settings of a `TransformerConfig` with this activation."""
    name = "swiglu" if options.activation == "situ_glu" else options.activation
    function, gated = next(key for key, value in _ACTIVATIONS.items() if value == name)
    settings = {"activation_func": function, "gated_linear_unit": gated}
    for key, theirs in ACTIVATION_SETTINGS.items():
        if getattr(options, key):
            options.require(key, hasattr(TransformerConfig, theirs), "needs a newer Megatron-Core; install 0.21.")
            settings[theirs] = getattr(options, key)
    return settings


def has_our_quantile_rule(config: TransformerConfig) -> bool:
    """Megatron's `global_batch` estimator is our quantile controller, if it has as many bins."""
    estimator = (
        option(config, "moe_router_quantile_balancing_estimation_scope"),
        option(config, "moe_router_qb_num_bins"),
    )
    return _balancing_type(config) == "quantile_balancing" and estimator == ("global_batch", BINS)


def own_selection(config: TransformerConfig) -> str | None:
    """The job's way to balance the selection itself, if only Megatron's code has it."""
    kind = _balancing_type(config)
    return kind if kind in SELECTING and not has_our_quantile_rule(config) else None


def is_sinkhorn(config: Any) -> bool:
    """Stock's sinkhorn has its own weights, and ignores the job's score function, groups, scaling factor and bias."""
    return _balancing_type(config) == "sinkhorn"


def _balancing_type(config: TransformerConfig) -> Any:
    kinds = option(config, "moe_router_load_balancing_type")  # The trainer's arguments may hold a list of one.
    return kinds[0] if isinstance(kinds, list) and len(kinds) == 1 else kinds


def bias_of(config: TransformerConfig) -> Bias:
    if has_our_quantile_rule(config):
        return Bias(controller="quantile")
    if not config.moe_router_enable_expert_bias or is_sinkhorn(config):
        return Bias()
    return Bias(rate=config.moe_router_bias_update_rate, frozen=config.moe_router_bias_update_rate == 0)


def stock_losses(config: TransformerConfig) -> dict[str, float]:
    """Megatron's name → coefficient, for each balance loss that it would apply."""
    kinds, coefficients = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    if isinstance(kinds, str):
        kinds, coefficients = [kinds], [coefficients]
    for kind in kinds:
        if kind not in (*SCOPES, *SELECTING, "none"):
            raise ConfigError(
                f"is not supported; use {', '.join(SCOPES)} or none.", "moe_router_load_balancing_type", kind
            )
    return {kind: coeff for kind, coeff in zip(kinds, coefficients, strict=True) if kind in SCOPES and coeff}


def balance_of(config: TransformerConfig) -> Balance:
    losses = {kind: coeff / weakening(config, kind) for kind, coeff in stock_losses(config).items()}
    if not losses:
        return Balance()
    main, *extra = (BalanceLoss(SCOPES[kind], coeff) for kind, coeff in losses.items())
    return Balance(main.scope, main.coeff, tuple(extra))


def z_loss_of(config: TransformerConfig) -> float:
    return config.moe_z_loss_coeff / weakening(config, "z_loss") if config.moe_z_loss_coeff else 0.0


def weakening(config: TransformerConfig, kind: str) -> int:
    """How many times weaker stock's gradient is than that of the loss's equation."""
    factor = _data_parallel_size() if kind == "global_aux_loss" else 1
    if not (PER_TOKEN_WEIGHS_SHARD and config.calculate_per_token_loss):
        return factor
    shards = config.tensor_model_parallel_size * config.context_parallel_size
    if shards * factor > 1:
        warn_once(
            f"This Megatron-Core's {kind} is {shards * factor} times weaker under calculate_per_token_loss, and the "
            "derived coefficient keeps that. A job that passes a padding mask differs; set its coefficient yourself."
        )
    if kind == "seq_aux_loss" and trainer_args() is None:
        warn_once(
            "Under calculate_per_token_loss, this Megatron-Core also divides seq_aux_loss by the microbatch size, "
            "which its config does not hold; divide balance.coeff by it to keep the job's strength."
        )
    elif kind == "seq_aux_loss":
        factor = trainer_args().micro_batch_size
    return factor * shards


def _data_parallel_size() -> int:
    if parallel_state.model_parallel_is_initialized():
        return parallel_state.get_data_parallel_world_size()
    if trainer_args() is None:
        raise ConfigError("global_aux_loss converts by the data-parallel size; initialize_model_parallel first.")
    return trainer_args().data_parallel_size
