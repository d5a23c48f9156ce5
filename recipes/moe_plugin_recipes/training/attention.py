"""A recipe's rotary positions and latent attention, on Megatron's own modules."""

import math
from typing import Any

from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from moe_plugin_recipes.attention import RopeScaling
from moe_plugin_recipes.recipe import Model
from moe_plugin_recipes.training.blocks import RMSNorm


def latent_settings(model: Model) -> dict[str, Any]:
    """The fields that `MLATransformerConfig` adds."""
    if (latent := model.latent_attention) is None:
        return {}
    settings = {
        "q_lora_rank": latent.q_lora_rank,
        "kv_lora_rank": latent.kv_lora_rank,
        "qk_head_dim": latent.qk_nope_head_dim,
        "qk_pos_emb_head_dim": latent.qk_rope_head_dim,
        "v_head_dim": latent.v_head_dim,
        "rotary_base": model.rope_base,
    }
    if (scaling := model.rope_scaling) is None:
        return settings | {"rope_type": "rope", "rotary_scaling_factor": 1}
    return settings | {"rope_type": "yarn", "rotary_scaling_factor": scaling.factor} | _yarn_settings(scaling)


def add_yarn_settings(config: TransformerConfig, model: Model) -> None:
    """Ordinary attention reads these from its config, which has no fields for them."""
    if scaling := _ordinary_yarn(model):
        settings = {"rotary_scaling_factor": scaling.factor, "correction_range_round_to_int": scaling.truncate}
        for name, value in (settings | _yarn_settings(scaling)).items():
            setattr(config, f"yarn_{name}", value)


def rotary_arguments(model: Model) -> dict[str, Any]:
    """For `GPTModel`."""
    scaling = model.rope_scaling
    return {
        "position_embedding_type": "yarn" if _ordinary_yarn(model) else "rope",
        "rotary_base": model.rope_base,
        "rotary_percent": model.rope_fraction,
        "seq_len_interpolation_factor": scaling.factor if scaling and scaling.type == "linear" else None,
    }


def adjust_attention(gpt: GPTModel, model: Model, engine: bool) -> None:
    """Sets what `GPTModel` has no argument for."""
    scaling = model.rope_scaling
    if scaling and scaling.type == "llama3":  # Megatron's own argument fixes all settings but the factor.
        gpt.rotary_pos_emb.inv_freq = _llama3_frequencies(gpt.rotary_pos_emb.inv_freq, scaling)
    if (yarn := _ordinary_yarn(model)) and model.rope_fraction < 1:  # Megatron's YaRN ignores `rotary_percent`.
        gpt.rotary_pos_emb = YarnRotaryEmbedding(
            int(model.head_size * model.rope_fraction),
            rotary_base=model.rope_base,
            scaling_factor=yarn.factor,
            correction_range_round_to_int=yarn.truncate,
            use_cpu_initialization=gpt.config.use_cpu_initialization,
            **_yarn_settings(yarn),
        )
    if latent := model.latent_attention:
        for attention in (layer.self_attention for layer in gpt.decoder.layers):
            if not latent.q_lora_rank:  # `qk_layernorm` is then off, as Megatron 0.21 would norm the queries' input.
                attention.kv_layernorm = RMSNorm(gpt.config, latent.kv_lora_rank, latent.norm_eps)
            for kind in ("q", "kv") if latent.q_lora_rank else ():
                norm = getattr(attention, f"linear_{kind}_up_proj" if engine else f"{kind}_layernorm")
                assert norm.eps == model.norm_eps, f"this Megatron-Core keeps the {kind} latent's norm elsewhere"
                norm.eps = latent.norm_eps


def _ordinary_yarn(model: Model) -> RopeScaling | None:
    scaling = model.rope_scaling
    return scaling if scaling and scaling.type == "yarn" and not model.latent_attention else None


def _yarn_settings(scaling: RopeScaling) -> dict[str, Any]:
    same = {name: getattr(scaling, name) for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")}
    return same | {"original_max_position_embeddings": scaling.original_max_positions}


def _llama3_frequencies(frequencies: Tensor, scaling: RopeScaling) -> Tensor:
    """Those that turn often within the original length stay, and those that turn seldom are slowed by the factor."""
    assert scaling.original_max_positions is not None
    turns = frequencies * scaling.original_max_positions / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)
