"""A recipe → the config.json of its export, in the spelling that transformers 4 and 5 both read."""

from typing import Any

from moe_plugin_recipes.attention import LATENT_WIDTHS
from moe_plugin_recipes.convert.architectures import HIDDEN_ACTS, OWN_ACTS, OWN_CLASS, Architecture, group_score_k
from moe_plugin_recipes.convert.config_json import MODEL_FIELDS
from moe_plugin_recipes.convert.rotary import scaling_fields
from moe_plugin_recipes.recipe import Recipe

OWN_MODULE = "modeling_moe_plugin"


def config_of(recipe: Recipe, architecture: Architecture, dtype: str) -> dict[str, Any]:
    """`recipe` has `model.vocab_size` set, and has been through `architecture.completed`."""
    model = recipe.model
    config = {
        "architectures": [architecture.model_class],
        "model_type": architecture.name,
        **{name: getattr(model, key) for key, name in MODEL_FIELDS.items()},
        **_attention(recipe, architecture),
        "rms_norm_eps": model.norm_eps,
        "tie_word_embeddings": model.tie_embeddings,
        "hidden_act": (HIDDEN_ACTS | OWN_ACTS)[recipe.moe.activation],
        "intermediate_size": recipe.dense_width,
        "dtype": dtype,
        "torch_dtype": dtype,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # Or the architecture's own would apply.
    }
    if architecture is OWN_CLASS:
        return config | _sigmoid_router(recipe) | _own_class(recipe)
    if architecture.router == "sigmoid":
        shared = recipe.moe.shared_width // recipe.moe.expert_width
        return config | _sigmoid_router(recipe) | {"n_shared_experts": shared, "num_nextn_predict_layers": 0}
    return config | _softmax_router(recipe, architecture) if architecture.router else config


def _attention(recipe: Recipe, architecture: Architecture) -> dict[str, Any]:
    model, own = recipe.model, architecture is OWN_CLASS
    config: dict[str, Any] = {
        "num_key_value_heads": model.kv_heads or model.heads,
        "head_dim": model.head_size,
        "max_position_embeddings": max(model.max_positions or 0, model.sequence_length),
        "rope_theta": model.rope_base,
    }
    if latent := model.latent_attention:
        config |= {name: getattr(latent, name) for name in LATENT_WIDTHS}
        config |= {"head_dim": latent.qk_rope_head_dim, "rope_interleave": True}
    if model.rope_scaling:
        config["rope_scaling"] = scaling_fields(model.rope_scaling)
    if architecture.partial_rope or own:
        config["partial_rotary_factor"] = model.rope_fraction
    if architecture.qk_norm is None or own:
        config |= {"use_qk_norm": bool(model.qk_norm), "attention_bias": model.qkv_bias}
    if architecture.sliding_window or own:
        config["sliding_window"] = model.sliding_window
    if architecture.name.startswith("qwen"):
        config["use_sliding_window"] = model.sliding_window is not None
    return config


def _softmax_router(recipe: Recipe, architecture: Architecture) -> dict[str, Any]:
    model, moe = recipe.model, recipe.moe
    coeff = moe.balance.coeff[-1][1] if isinstance(moe.balance.coeff, tuple) else moe.balance.coeff
    config: dict[str, Any] = {
        "num_local_experts" if architecture.name == "mixtral" else "num_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
        architecture.width_field: moe.expert_width,
        "router_aux_loss_coef": coeff * (model.layers - model.dense_layers) / moe.top_k,
    }
    if not architecture.always_normalizes:
        config["norm_topk_prob"] = moe.normalize
    if architecture.dense_layers:
        config["mlp_only_layers"] = list(range(model.dense_layers))
    if architecture.gated_shared_expert:
        config["shared_expert_intermediate_size"] = moe.shared_width
    return config


def _sigmoid_router(recipe: Recipe) -> dict[str, Any]:
    moe = recipe.moe
    limited = moe.group_top_k < moe.num_groups
    return {
        "first_k_dense_replace": recipe.model.dense_layers,
        "n_routed_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
        "moe_intermediate_size": moe.expert_width,
        "n_group": moe.num_groups if limited else 1,
        "topk_group": moe.group_top_k if limited else 1,
        "norm_topk_prob": moe.normalize,
        "routed_scaling_factor": float(moe.scales.routed),
        # transformers takes these two for granted, and servers such as vLLM read them.
        "scoring_func": moe.score,
        "topk_method": "noaux_tc",
    }


def _own_class(recipe: Recipe) -> dict[str, Any]:
    model, moe = recipe.model, recipe.moe
    classes = {"AutoConfig": "Config", "AutoModel": "Model", "AutoModelForCausalLM": "ForCausalLM"}
    return {
        "auto_map": {auto: f"{OWN_MODULE}.MoePlugin{name}" for auto, name in classes.items()},
        "qk_norm_across_heads": model.qk_norm == "across_heads",
        "post_norm": model.post_norm,
        "gated_mlp": moe.gated,
        "activation_clamp": moe.activation_clamp,
        "activation_offset": moe.activation_offset,
        "activation_cap": moe.activation_cap,
        "activation_up_cap": moe.activation_up_cap,
        "moe_bias": moe.linear_bias,
        "moe_latent_size": moe.latent_size,
        "moe_latent_norm_eps": moe.latent_norm_eps if moe.latent_norm else None,
        "group_score_k": group_score_k(recipe),
        "shared_expert_intermediate_size": moe.shared_width,
        "shared_expert_gate": moe.shared_gate,
        "shared_scaling_factor": moe.scales.shared,
    }
