"""A Hugging Face config.json → a recipe's `model:` and `moe:` sections."""

import logging
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.attention import LATENT_WIDTHS
from moe_plugin_recipes.convert.architectures import BUILT_IN, HIDDEN_ACTS, Architecture
from moe_plugin_recipes.convert.files import read_json
from moe_plugin_recipes.convert.rotary import read_scaling
from moe_plugin_recipes.recipe import MAX_LAYERS

_log = logging.getLogger(__name__)

DEFAULT_SEQUENCE_LENGTH = 4096
MODEL_FIELDS = {  # A key under `model:` → its field.
    "layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "vocab_size": "vocab_size",
}
# Fields that change what the model computes, each with the value at which it does not.
_NEUTRAL = {
    "attention_bias": False,
    "clip_qkv": None,
    "is_causal": True,
    "mlp_bias": False,
    "moe_layer_freq": 1,
    "per_layer_config": None,
    "rope_interleaved": False,
}
_DEEPSEEK_NEUTRAL = {"rope_interleave": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_TRAINING_NOISE = ("attention_dropout", "router_jitter_noise")
_BOOKKEEPING = {
    *("_name_or_path", "bos_token_id", "dtype", "eos_token_id", "initializer_range", "max_window_layers"),
    *("output_router_logits", "pad_token_id", "torch_dtype", "transformers_version", "use_cache"),
    *("ep_size", "is_llama_config", "num_mtp_layers", "num_nextn_predict_layers", "pretraining_tp", "seq_aux"),
    *("quantization_config", "transformers.js_config"),
}
_REQUIRED: Any = object()


class _Fields:
    """Typed access to config.json, which remembers the fields that nobody has asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self.values = path, read_json(path)
        self.unread = self.values.keys() - _BOOKKEEPING

    def get(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        self.unread.discard(name)
        if (value := self.values.get(name)) is None:
            if default is _REQUIRED:
                raise ConfigError(f"{str(self.path)!r} has no {name}; give a config that transformers saved.")
            return default
        if kind is int and not (isinstance(value, int) and value > 0):
            raise self.refusal(name, "must be a whole number above 0")
        if not isinstance(value, (int, float) if kind is float else kind):
            raise self.refusal(name, f"must be a {kind.__name__}")
        return value

    def refusal(self, name: str, reason: str = "cannot be imported") -> ConfigError:
        return ConfigError(f"{name}={self.values[name]!r:.200} in {str(self.path)!r} {reason}.")


def read_config(path: Path) -> tuple[Architecture, dict[str, Any]]:
    """The architecture, and the recipe's sections that describe it."""
    fields = _Fields(path)
    if (architecture := BUILT_IN.get(fields.get("model_type", str))) is None:
        raise fields.refusal("model_type", f"cannot be imported; those that can are {', '.join(BUILT_IN)}")
    if fields.get("architectures", list, None) not in (None, [architecture.model_class]):
        raise fields.refusal("architectures", f"cannot be imported; only {architecture.model_class} can")
    neutrals = _NEUTRAL | (_DEEPSEEK_NEUTRAL if architecture.router == "sigmoid" else {})
    if architecture.qkv_bias is None:
        del neutrals["attention_bias"]
    if architecture.name != "deepseek_v3":
        neutrals["auto_map"] = None
    elif fields.get("auto_map", object, None):  # Its releases carry the code from before transformers had the class.
        _log.warning("The folder's own code (auto_map) is ignored. This imports transformers' DeepseekV3ForCausalLM.")
    for name, neutral in neutrals.items():
        if fields.get(name, object, neutral) != neutral:
            raise fields.refusal(name, "changes the model in a way that a recipe cannot express")
    model = _model(fields, architecture)
    moe = _moe(fields, architecture, model)
    for name in _TRAINING_NOISE:
        if value := fields.get(name, float, 0):
            _log.warning("%s=%s acts in training only, and the recipe trains without it.", name, value)
    if unknown := sorted(name for name in fields.unread if fields.values[name]):
        _log.warning("Not imported, as %s does not define them: %s.", architecture.model_class, ", ".join(unknown))
    return architecture, {"model": model, "moe": moe}


def _model(fields: _Fields, architecture: Architecture) -> dict[str, Any]:
    model = {key: fields.get(name, int) for key, name in MODEL_FIELDS.items()}
    positions = fields.get("max_position_embeddings", int, None)
    model |= _latent_attention(fields) if architecture.latent_attention else _attention(fields, architecture)
    model |= _rotary(fields, architecture, positions) | {
        "sequence_length": min(positions or DEFAULT_SEQUENCE_LENGTH, DEFAULT_SEQUENCE_LENGTH),
        "max_positions": positions,
        "sliding_window": _window(fields, architecture),
        "norm_eps": fields.get("rms_norm_eps", float, architecture.norm_eps),
        "post_norm": architecture.post_norm or None,
        "tie_embeddings": fields.get("tie_word_embeddings", bool, False),
    }
    if architecture.dense_layers or architecture.router is None:
        model["dense_layers"] = _dense_layers(fields, architecture, model["layers"])
        model["dense_width"] = fields.get("intermediate_size", int, None if architecture.router else _REQUIRED)
    return {key: value for key, value in model.items() if value is not None}


def _window(fields: _Fields, architecture: Architecture) -> int | None:
    if any(kind != "full_attention" for kind in fields.get("layer_types", list, [])):
        raise fields.refusal("layer_types", "gives only some layers a window, which a recipe cannot express")
    # Qwen's configs state a window even where it is switched off.
    switch = "use_sliding_window" if architecture.name.startswith("qwen") else "sliding_window"
    if not fields.get(switch, object, architecture.name == "mistral" and switch not in fields.values):
        fields.unread.discard("sliding_window")
        return None
    if not architecture.sliding_window:
        raise fields.refusal(switch, f"cannot be imported for {architecture.name}")
    return fields.get("sliding_window", int, None if "sliding_window" in fields.values else _REQUIRED)


def _latent_attention(fields: _Fields) -> dict[str, Any]:
    latent = {name: fields.get(name, int, None if name == "q_lora_rank" else _REQUIRED) for name in LATENT_WIDTHS}
    heads = fields.get("num_attention_heads", int)
    if fields.get("num_key_value_heads", int, heads) != heads:
        raise fields.refusal("num_key_value_heads", "must equal num_attention_heads in latent attention")
    fields.unread -= {"head_dim", "qk_head_dim"}  # transformers derives them.
    return {"latent_attention": latent}


def _attention(fields: _Fields, architecture: Architecture) -> dict[str, Any]:
    qk_norm, qkv_bias = architecture.qk_norm, architecture.qkv_bias
    if architecture.name == "qwen2_moe":
        qkv_bias = fields.get("qkv_bias", bool, True)
    return {
        "kv_heads": fields.get("num_key_value_heads", int, None),
        "head_dim": fields.get("head_dim", int, 128 if architecture.name == "qwen3" else None),
        "qk_norm": fields.get("use_qk_norm", bool, False) if qk_norm is None else qk_norm,
        "qkv_bias": fields.get("attention_bias", bool, False) if qkv_bias is None else qkv_bias,
    }


def _rotary(fields: _Fields, architecture: Architecture, positions: int | None) -> dict[str, Any]:
    """Since transformers 5, `rope_parameters` holds what `rope_theta` and `rope_scaling` did."""
    stated = {name: fields.get(name, dict, {}) for name in ("rope_scaling", "rope_parameters")}
    name = "rope_scaling" if stated["rope_scaling"] else "rope_parameters"
    given = dict(stated[name])
    base = given.pop("rope_theta", fields.get("rope_theta", float, architecture.rope_base))
    fraction = fields.get("partial_rotary_factor", float, 0.5 if architecture.partial_rope else 1)
    if (fraction := given.pop("partial_rotary_factor", fraction)) != 1 and not architecture.partial_rope:
        culprit = name if "partial_rotary_factor" in stated[name] else "partial_rotary_factor"
        raise fields.refusal(culprit, f"cannot be imported for {architecture.name}")
    original = fields.get("original_max_position_embeddings", int, None)
    if original and given.get("rope_type", given.get("type")) in ("llama3", "yarn"):
        given["original_max_position_embeddings"] = original  # transformers prefers this one too.
    try:
        scaling = read_scaling(given, positions, architecture.latent_attention)
    except ValueError as error:
        raise fields.refusal(name, str(error)) from None
    return {"rope_base": base, "rope_fraction": None if fraction == 1 else fraction, "rope_scaling": scaling}


def _dense_layers(fields: _Fields, architecture: Architecture, layers: int) -> int:
    if architecture.router is None:
        return layers
    if architecture.router == "sigmoid":
        return fields.get("first_k_dense_replace", float, 3 if architecture.latent_attention else 1)
    listed, step = fields.get("mlp_only_layers", list, []), fields.get("decoder_sparse_step", int, 1)
    dense = [i for i in range(min(layers, MAX_LAYERS)) if i in listed or (i + 1) % step]
    if dense != list(range(len(dense))):
        name = "decoder_sparse_step" if step > 1 else "mlp_only_layers"
        raise fields.refusal(name, "puts a dense layer after an MoE layer, and a recipe has its dense layers first")
    return len(dense)


def _moe(fields: _Fields, architecture: Architecture, model: dict[str, Any]) -> dict[str, Any]:
    activations = {theirs: ours for ours, theirs in HIDDEN_ACTS.items()} | {"swish": "swiglu"}
    if (activation := activations.get(fields.get("hidden_act", str, "silu"))) is None:
        raise fields.refusal("hidden_act", f"cannot be imported; those that can are {', '.join(activations)}")
    if architecture.router is None:  # No layer has experts, so only the activation is used.
        return {"num_experts": 2, "top_k": 2, "expert_width": model["dense_width"], "activation": activation}
    sigmoid = architecture.router == "sigmoid"
    usual = "n_routed_experts" if sigmoid else "num_experts"
    counts = {fields.get(name, int, None) for name in (usual, "num_local_experts")} - {None}
    if len(counts) > 1:
        raise fields.refusal(usual, "differs from num_local_experts")
    moe = {
        "num_experts": counts.pop() if counts else fields.get(usual, int),
        "top_k": fields.get("num_experts_per_tok", int),
        "expert_width": fields.get(architecture.width_field, int),
        "activation": activation,
        "normalize": architecture.always_normalizes or fields.get("norm_topk_prob", bool, sigmoid),
    }
    if sigmoid:
        return _sigmoid_router(fields, architecture, moe["expert_width"]) | moe
    if architecture.gated_shared_expert:
        moe["shared_width"] = fields.get("shared_expert_intermediate_size", int)
    # Theirs is K times the load-balancing loss over all layers pooled, and ours a sum over layers.
    coeff = fields.get("router_aux_loss_coef", float, architecture.balance_coeff) * moe["top_k"]
    balance = {"scope": "local", "coeff": coeff / max(model["layers"] - model.get("dense_layers", 0), 1)}
    return {"preset": "olmoe" if architecture.name == "flex_olmo" else architecture.name, **moe, "balance": balance}


def _sigmoid_router(fields: _Fields, architecture: Architecture, expert_width: int) -> dict[str, Any]:
    """The preset has DeepSeek-V3's rate for the bias. Its weak loss on each sequence is the default here."""
    deepseek = architecture.latent_attention
    groups = fields.get("n_group", int, 8 if deepseek else 1), fields.get("topk_group", int, 4 if deepseek else 1)
    limited = groups[1] != groups[0]
    return {
        "preset": "deepseek_v3",
        "shared_width": fields.get("n_shared_experts", int, 1) * expert_width,
        "num_groups": groups[0] if limited else 1,
        "group_top_k": groups[1] if limited else 1,
        "group_score_k": 2 if limited else None,
        "merge": {"routed": fields.get("routed_scaling_factor", float, 2.5 if deepseek else 1)},
        "balance": {"scope": "instance", "coeff": fields.get("aux_loss_alpha", float, 1e-4)},
    }


def read_fp8_block(path: Path) -> tuple[int, ...] | None:
    """The shape of the blocks that share a scale, if the weights are in DeepSeek's FP8 format."""
    fields = _Fields(path)
    if not (given := fields.get("quantization_config", dict, None)):
        return None
    block = given.get("weight_block_size")
    whole = isinstance(block, list) and len(block) == 2 and all(isinstance(size, int) and size > 0 for size in block)
    if given.get("quant_method") != "fp8" or not whole:
        raise fields.refusal("quantization_config", "cannot be imported; only fp8 with a weight_block_size can")
    return tuple(block)
