"""What Megatron's trainer and our layer recorded in a checkpoint → the recipe of the same model."""

import dataclasses
import logging
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from omegaconf import OmegaConf
from torch import Tensor

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.megatron.adoption.translate import (
    activation_of,
    additions_of,
    is_sinkhorn,
    megatron_activation,
    own_selection,
    routed_scale_of,
    selection_of,
)
from moe_plugin.megatron.checkpoint import conventions
from moe_plugin_recipes.convert.weights import Tensors
from moe_plugin_recipes.loading import apply_override, build_recipe
from moe_plugin_recipes.recipe import Recipe

_log = logging.getLogger(__name__)

_TRACKER = "latest_checkpointed_iteration.txt"
# Arguments that change what the weights compute. Most others that do so add tensors, and are found by those.
_MUST_BE_OFF = (
    *("add_bias_linear", "apply_layernorm_1p", "apply_residual_connection_post_layernorm", "attention_output_gate"),
    *("attn_logit_softcapping", "enable_mhc_connections", "experimental_attention_variant"),
    *("heterogeneous_layers_config_path", "hybrid_layer_pattern", "hybrid_override_pattern"),
    *("layernorm_zero_centered_gamma", "moe_apply_probs_on_input", "moe_num_hash_layers"),
    *("moe_router_force_biased", "moe_router_force_load_balancing", "moe_shortcut_connection", "no_rope_freq"),
    *("qk_l2_norm", "rotary_interleaved", "softmax_scale", "use_mup", "window_attn_skip_freq"),
)
_NEUTRAL = dict.fromkeys(_MUST_BE_OFF) | {"normalization": "RMSNorm", "softmax_type": "vanilla"}


class Arguments(SimpleNamespace):
    """The trainer's arguments. One that its version of Megatron lacks is None."""

    def __getattr__(self, name: str) -> Any:
        return None


def newest_checkpoint(save: Path) -> Path | None:
    """The one that the trainer would resume from, if `save` is a `--save` folder."""
    if not (tracker := save / _TRACKER).is_file():
        return None
    name = tracker.read_bytes().decode(errors="replace").strip()
    checkpoint = save / (f"iter_{int(name):07d}" if name.isdecimal() else "release")
    if not (checkpoint / ".metadata").is_file():
        raise ConfigError(
            f"{str(tracker)!r} names {name!r:.40}, which is no checkpoint in the torch_dist format; give an iter_ "
            "folder that is, or save with --ckpt-format torch_dist."
        )
    return checkpoint


def job_recipe(args: Arguments, metadata: dict[str, Any], folder: Path) -> Recipe:
    """`metadata` is the checkpoint's content metadata."""
    try:
        for name, neutral in _NEUTRAL.items():
            if (getattr(args, name) or neutral) != neutral:
                raise _refusal(args, name)
        values = {"run_dir": str(folder), "model": _model(args), "moe": _moe(args)}
        recipe = build_recipe(values)
        if not conventions.misdescribes(conventions.recorded(metadata), args):
            recipe = with_record(recipe, metadata)
        if _biases_logits(args):
            if recipe.moe.score not in ("softmax", "topk_softmax"):
                raise ConfigError(
                    f"its micro_batch quantile estimator biases the logits, and no architecture does so under "
                    f"{recipe.moe.score} scores; train with the global_batch estimator."
                )
            recipe = dataclasses.replace(recipe, moe=dataclasses.replace(recipe.moe, score="topk_softmax"))
        by_flags = dataclasses.replace(recipe.moe, **_activation(args)).activation_text
        if by_flags != recipe.moe.activation_text and (recipe.model.dense_layers or recipe.moe.shared_width):
            raise ConfigError(f"its routed experts have {recipe.moe.activation_text} and its other MLPs {by_flags}.")
    except ConfigError as error:
        raise ConfigError(f"{str(folder)!r} cannot be exported or evaluated: {error}") from None
    if args.spec and not getattr(conventions.recorded(metadata), "selection", None):
        _log.warning("The job had --spec %s. Only its flags and its weights are read, not that code.", args.spec)
    return recipe


class JobWeights:
    """A job's tensors. The `qb_beta` that its router subtracts from the logits becomes a selection bias."""

    def __init__(self, stored: Tensors, args: Arguments) -> None:
        self.folder, self._stored = stored.folder, stored
        betas = [name for name in stored.shapes if name.endswith(".router.qb_beta") and _biases_logits(args)]
        self._betas = {name.removesuffix("qb_beta") + "expert_bias": name for name in betas}
        unread = [name for name in stored.shapes if name.endswith(".router.expert_bias") and is_sinkhorn(args)]
        self.shapes = {name: shape for name, shape in stored.shapes.items() if name not in betas + unread}
        self.shapes |= {name: stored.shapes[beta] for name, beta in self._betas.items()}

    def read(self, name: str) -> Tensor:
        return -self._stored.read(self._betas[name]) if name in self._betas else self._stored.read(name)


def _biases_logits(args: Arguments) -> bool:
    pooled = args.moe_router_quantile_balancing_estimation_scope == "global_batch"
    return own_selection(args) == "quantile_balancing" and not pooled


def job_tokenizer(args: Arguments) -> str | None:
    return args.tokenizer_model if args.tokenizer_type == "HuggingFaceTokenizer" else None


def with_record(recipe: Recipe, metadata: dict[str, Any]) -> Recipe:
    """`recipe` with the routing and the merge that our layer recorded, if it wrote the checkpoint."""
    if (saved := conventions.recorded(metadata)) is None:
        return recipe
    changes: dict[str, Any] = {"score": saved.score, "normalize": saved.normalize, **(saved.selection or {})}
    changes["merge"] = {"routed": saved.routed_scale, "shared": saved.shared_scale}
    return dataclasses.replace(recipe, moe=dataclasses.replace(recipe.moe, **changes))


def _refusal(args: Arguments, name: str) -> ConfigError:
    return ConfigError(f"no architecture has the job's {name}={getattr(args, name)!r:.80}.")


def _model(args: Arguments) -> dict[str, Any]:
    layers, frequency = args.num_layers, args.moe_layer_freq or 1
    sparse = frequency if isinstance(frequency, list) else [index % frequency == 0 for index in range(layers)]
    if args.num_experts and sparse != sorted(sparse):
        raise _refusal(args, "moe_layer_freq")
    if args.window_size and args.window_size[1] != 0:
        raise _refusal(args, "window_size")
    if args.position_embedding_type not in ("rope", "yarn") and not (
        args.multi_latent_attention and args.position_embedding_type == "none"
    ):
        raise _refusal(args, "position_embedding_type")
    return {
        "layers": layers,
        "hidden_size": args.hidden_size,
        "heads": args.num_attention_heads,
        "sequence_length": args.seq_length,
        "max_positions": args.max_position_embeddings,
        "sliding_window": args.window_size[0] + 1 if args.window_size and args.window_size[0] >= 0 else None,
        "dense_layers": sparse.count(0) if args.num_experts else layers,
        "dense_width": args.ffn_hidden_size,
        "norm_eps": args.layernorm_epsilon or args.norm_epsilon,
        "rope_base": args.rotary_base,
        "tie_embeddings": not args.untie_embeddings_and_output_weights,
    } | (_latent_attention(args) if args.multi_latent_attention else _attention(args))


def _attention(args: Arguments) -> dict[str, Any]:
    attention = {
        "kv_heads": args.num_query_groups if args.group_query_attention else None,
        "head_dim": args.kv_channels,
        "qk_norm": bool(args.qk_layernorm),
        "qkv_bias": bool(args.add_qkv_bias),
    }
    stretch = args.rotary_seq_len_interpolation_factor
    if args.position_embedding_type == "yarn":  # Megatron's YaRN rotates whole heads, whatever --rotary-percent says.
        scaling = _yarn(args, args.yarn_original_max_position_embeddings) | {
            "beta_fast": args.yarn_beta_fast or 32,
            "beta_slow": args.yarn_beta_slow or 1,
            "truncate": args.yarn_correction_range_round_to_int is not False,
        }
        return attention | {"rope_scaling": scaling}
    if args.use_rope_scaling and stretch:
        raise _refusal(args, "rotary_seq_len_interpolation_factor")
    if args.use_rope_scaling:
        attention["rope_scaling"] = {
            "type": "llama3",
            "factor": args.rope_scaling_factor,
            "original_max_positions": 8192,
        }
    elif stretch:
        attention["rope_scaling"] = {"type": "linear", "factor": stretch}
    return attention | {"rope_fraction": min(args.rotary_percent, 1)}


def _latent_attention(args: Arguments) -> dict[str, Any]:
    if not args.qk_layernorm:
        raise _refusal(args, "qk_layernorm")
    scaled, yarn = args.rotary_scaling_factor > 1, args.rope_type != "rope"
    if not yarn and args.rotary_percent < 1:
        raise _refusal(args, "rotary_percent")
    if not yarn and scaled and args.mscale_all_dim:  # Megatron then scales the attention logits, but not the positions.
        raise _refusal(args, "mscale_all_dim")
    return {
        "latent_attention": {
            "q_lora_rank": args.q_lora_rank,
            "kv_lora_rank": args.kv_lora_rank,
            "qk_nope_head_dim": args.qk_head_dim,
            "qk_rope_head_dim": args.qk_pos_emb_head_dim,
            "v_head_dim": args.v_head_dim,
            "norm_eps": args.layernorm_epsilon or args.norm_epsilon,
        },
        "rope_scaling": _yarn(args, args.original_max_position_embeddings) if yarn and scaled else None,
    }


def _yarn(args: Arguments, original_positions: int | None) -> dict[str, Any]:
    return {
        "type": "yarn",
        "factor": args.rotary_scaling_factor,
        "original_max_positions": original_positions or 4096,
        "mscale": args.mscale,
        "mscale_all_dim": args.mscale_all_dim,
    }


def _activation(args: Arguments) -> dict[str, Any]:
    """The flags become a config's fields as in Megatron's trainer."""
    name = next((name for name in ("swiglu", "squared_relu", "quick_geglu") if getattr(args, name)), "gelu")
    config = vars(args) | megatron_activation(MoEConfig(1, 1, 2, 2, activation=name))  # type: ignore[arg-type]
    config["bias_activation_fusion"] = args.bias_swiglu_fusion if args.swiglu else args.bias_gelu_fusion
    if (settings := activation_of(Arguments(**config))) is None:
        raise ConfigError(f"what the job's {name} computes depends on Megatron's fused kernels.")
    return settings


def _moe(args: Arguments) -> dict[str, Any]:
    if not args.num_experts:
        return {"num_experts": 2, "top_k": 2, "expert_width": args.ffn_hidden_size} | _activation(args)
    moe = selection_of(args) | {
        "num_experts": args.num_experts,
        "top_k": args.moe_router_topk,
        "expert_width": args.moe_ffn_hidden_size,
        "shared_width": args.moe_shared_expert_intermediate_size or 0,
        "shared_gate": bool(args.moe_shared_expert_intermediate_size and args.moe_shared_expert_gate),
        **_activation(args),
        **additions_of(args),
        "merge": {"routed": routed_scale_of(args)},
    }
    if isinstance(args.moe_aux_loss_coeff, float):
        moe["balance"] = {"coeff": args.moe_aux_loss_coeff}
    # The first release's record holds the score and the merge only, so the launcher's own flag has to give the rest.
    tree = OmegaConf.create({"moe": moe})
    for override in args.plugin or ():
        if override.partition("=")[0].removeprefix("moe.") in conventions.SELECTION:
            apply_override(tree, override)
    return dict(OmegaConf.to_container(tree.moe))  # type: ignore[arg-type]
