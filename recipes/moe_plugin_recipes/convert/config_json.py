"""A Hugging Face config.json → a recipe's `model:` and `moe:` sections, and back."""

import logging
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.architectures import ARCHITECTURES, HIDDEN_ACTS, Architecture
from moe_plugin_recipes.convert.files import read_json
from moe_plugin_recipes.recipe import MAX_LAYERS, Recipe

_log = logging.getLogger(__name__)

DEFAULT_SEQUENCE_LENGTH = 4096
_SAME = {  # A key under `model:` → its field.
    "layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "vocab_size": "vocab_size",
}
# Fields that change what the model computes, each with the value at which it does not.
_NEUTRAL = {
    "attention_bias": False,
    "auto_map": None,
    "clip_qkv": None,
    "is_causal": True,
    "partial_rotary_factor": 1,
    "per_layer_config": None,
    "quantization_config": None,
}
_TRAINING_NOISE = ("attention_dropout", "router_jitter_noise")
_BOOKKEEPING = {
    *("_name_or_path", "bos_token_id", "dtype", "eos_token_id", "initializer_range", "max_window_layers"),
    *("output_router_logits", "pad_token_id", "torch_dtype", "transformers_version", "use_cache"),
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
    if (architecture := ARCHITECTURES.get(fields.get("model_type", str))) is None:
        raise fields.refusal("model_type", f"cannot be imported; those that can are {', '.join(ARCHITECTURES)}")
    if fields.get("architectures", list, None) not in (None, [architecture.model_class]):
        raise fields.refusal("architectures", f"cannot be imported; only {architecture.model_class} can")
    for name, neutral in _NEUTRAL.items():
        if fields.get(name, object, neutral) != neutral:
            raise fields.refusal(name, "changes the model in a way that a recipe cannot express")
    model = _model(fields, architecture)
    moe = _moe(fields, architecture, model["layers"] - model.get("dense_layers", 0))
    for name in _TRAINING_NOISE:
        if value := fields.get(name, float, 0):
            _log.warning("%s=%s acts in training only, and the recipe trains without it.", name, value)
    if unknown := sorted(name for name in fields.unread if fields.values[name]):
        _log.warning("Not imported, as %s does not define them: %s.", architecture.model_class, ", ".join(unknown))
    return architecture, {"model": model, "moe": moe}


def _model(fields: _Fields, architecture: Architecture) -> dict[str, Any]:
    model = {key: fields.get(name, int) for key, name in _SAME.items()}
    positions = fields.get("max_position_embeddings", int, None)
    model |= {
        "kv_heads": fields.get("num_key_value_heads", int, None),
        "head_dim": fields.get("head_dim", int, None),
        "sequence_length": min(positions or DEFAULT_SEQUENCE_LENGTH, DEFAULT_SEQUENCE_LENGTH),
        "max_positions": positions,
        "sliding_window": _window(fields, architecture),
        "qk_norm": architecture.qk_norm,
        "qkv_bias": architecture.shared_expert and fields.get("qkv_bias", bool, True),
        "norm_eps": fields.get("rms_norm_eps", float, architecture.norm_eps),
        "rope_base": _rope_base(fields, architecture),
        "tie_embeddings": fields.get("tie_word_embeddings", bool, False),
    }
    if architecture.dense_layers:
        listed, step = fields.get("mlp_only_layers", list, []), fields.get("decoder_sparse_step", int, 1)
        dense = [i for i in range(min(model["layers"], MAX_LAYERS)) if i in listed or (i + 1) % step]
        if dense != list(range(len(dense))):
            name = "decoder_sparse_step" if step > 1 else "mlp_only_layers"
            raise fields.refusal(name, "puts a dense layer after an MoE layer, and a recipe has its dense layers first")
        model |= {"dense_layers": len(dense), "dense_width": fields.get("intermediate_size", int, None)}
    return {key: value for key, value in model.items() if value is not None}


def _window(fields: _Fields, architecture: Architecture) -> int | None:
    if any(kind != "full_attention" for kind in fields.get("layer_types", list, [])):
        raise fields.refusal("layer_types", "gives only some layers a window, which a recipe cannot express")
    # Qwen's configs state a window even where it is switched off.
    switch = "use_sliding_window" if architecture.name.startswith("qwen") else "sliding_window"
    if not fields.get(switch, object, None):
        fields.unread.discard("sliding_window")
        return None
    if not architecture.sliding_window:
        raise fields.refusal(switch, f"cannot be imported for {architecture.name}")
    return fields.get("sliding_window", int, None if "sliding_window" in fields.values else _REQUIRED)


def _rope_base(fields: _Fields, architecture: Architecture) -> float:
    """Since transformers 5, `rope_parameters` holds what `rope_theta` and `rope_scaling` did."""
    base = fields.get("rope_theta", float, architecture.rope_base)
    given = {name: fields.get(name, dict, {}) for name in ("rope_scaling", "rope_parameters")}
    name = "rope_scaling" if given["rope_scaling"] else "rope_parameters"
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    if any(plain.get(key) != value for key, value in given[name].items() if key != "rope_theta"):
        raise fields.refusal(name, "scales the rotary positions, which a recipe cannot express")
    return given[name].get("rope_theta", base)


def _moe(fields: _Fields, architecture: Architecture, layers: int) -> dict[str, Any]:
    activations = {theirs: ours for ours, theirs in HIDDEN_ACTS.items()} | {"swish": "swiglu"}
    if (activation := activations.get(fields.get("hidden_act", str, "silu"))) is None:
        raise fields.refusal("hidden_act", f"cannot be imported; those that can are {', '.join(activations)}")
    counts = {fields.get(name, int, None) for name in ("num_experts", "num_local_experts")} - {None}
    if len(counts) > 1:
        raise fields.refusal("num_experts", "differs from num_local_experts")
    top_k = fields.get("num_experts_per_tok", int)
    coeff = fields.get("router_aux_loss_coef", float, architecture.balance_coeff)
    moe = {
        "preset": architecture.name,
        "num_experts": counts.pop() if counts else fields.get("num_experts", int),
        "top_k": top_k,
        "expert_width": fields.get(architecture.width_field, int),
        "activation": activation,
        "normalize": architecture.always_normalizes or fields.get("norm_topk_prob", bool, False),
        # Theirs is K times Eq. 30 over all layers pooled, and ours a sum over layers.
        "balance": {"scope": "local", "coeff": coeff * top_k / max(layers, 1)},
    }
    if architecture.shared_expert:
        moe["shared_width"] = fields.get("shared_expert_intermediate_size", int)
    return moe


def config_of(recipe: Recipe, architecture: Architecture, dtype: str) -> dict[str, Any]:
    """In the spelling that transformers 4 and 5 both read. `recipe` has `model.vocab_size` set."""
    model, moe = recipe.model, recipe.moe
    coeff = moe.balance.coeff[-1][1] if isinstance(moe.balance.coeff, tuple) else moe.balance.coeff
    config = {
        "architectures": [architecture.model_class],
        "model_type": architecture.name,
        **{name: getattr(model, key) for key, name in _SAME.items()},
        "num_key_value_heads": model.kv_heads or model.heads,
        "head_dim": model.head_size,
        "max_position_embeddings": max(model.max_positions or 0, model.sequence_length),
        "rms_norm_eps": model.norm_eps,
        "rope_theta": model.rope_base,
        "tie_word_embeddings": model.tie_embeddings,
        "hidden_act": HIDDEN_ACTS[moe.activation],
        "num_local_experts" if architecture.name == "mixtral" else "num_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
        architecture.width_field: moe.expert_width,
        "router_aux_loss_coef": coeff * (model.layers - model.dense_layers) / moe.top_k,
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    if not architecture.always_normalizes:
        config["norm_topk_prob"] = moe.normalize
    if architecture.dense_layers:
        config |= {"mlp_only_layers": list(range(model.dense_layers)), "intermediate_size": recipe.dense_width}
    if architecture.sliding_window:
        config["sliding_window"] = model.sliding_window
    if architecture.name.startswith("qwen"):
        config["use_sliding_window"] = model.sliding_window is not None
    if architecture.shared_expert:
        config["shared_expert_intermediate_size"] = moe.shared_width
    return config
