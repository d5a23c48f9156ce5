"""What each Hugging Face architecture can represent."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from moe_plugin import ConfigError
from moe_plugin_recipes.recipe import Recipe

HIDDEN_ACTS = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
# These only our own class has. It bounds SiTU's linear factor itself.
OWN_ACTS = {"quick_geglu": "quick_gelu", "situ_glu": "silu", "squared_relu": "relu2"}
OWN_ACTS |= {name: name for name in HIDDEN_ACTS.values()}


@dataclass(frozen=True)
class Architecture:
    name: str  # `model_type` in config.json
    model_class: str
    router: Literal["softmax", "sigmoid"] | None  # None: dense. Sigmoids come with a bias, groups and shared experts.
    norm_eps: float = 1e-6  # This and the next two stand in where config.json is silent.
    rope_base: float = 1e4
    balance_coeff: float = 1e-3
    width_field: str = "moe_intermediate_size"  # of an expert
    qk_norm: bool | Literal["across_heads"] | None = False  # None: config.json says whether each head has one.
    qkv_bias: bool | None = False  # None: config.json says.
    dense_layers: bool = False
    sliding_window: bool = False
    always_normalizes: bool = False
    gated_shared_expert: bool = False
    partial_rope: bool = False
    latent_attention: bool = False
    post_norm: bool = False

    def obstacles(self, recipe: Recipe, biased: bool) -> Iterator[str]:
        """What this architecture has no place for. `biased`: the weights hold a selection bias that is not zero."""
        model, moe = recipe.model, recipe.moe
        dense, sigmoid = model.dense_layers == model.layers, self.router == "sigmoid"
        blocked = {
            "model.qk_norm": model.qk_norm not in ((False, True) if self.qk_norm is None else (self.qk_norm,)),
            "model.head_dim": (self.name == "olmoe" and model.query_width != model.hidden_size)
            or (self.name == "llama" and model.hidden_size % model.heads),
            "model.dense_layers": dense != (self.router is None)
            or (not dense and model.dense_layers and not self.dense_layers),
            "model.sliding_window": model.sliding_window and not self.sliding_window,
            "model.qkv_bias": model.qkv_bias and self.qkv_bias is False,
            "model.rope_fraction": model.rope_fraction < 1 and not self.partial_rope,
            "model.post_norm": model.post_norm != self.post_norm,
            "moe.activation": moe.activation not in HIDDEN_ACTS,
            "moe.activation_clamp": moe.activation_clamp,
            "moe.activation_offset": moe.activation_offset,
        }
        if self.router and not dense:
            groups = moe.group_top_k < moe.num_groups
            blocked |= {
                "moe.score": moe.score not in (("sigmoid",) if sigmoid else ("softmax", "topk_softmax")),
                "moe.normalize": self.always_normalizes and not moe.normalize,
                "moe.num_experts": sigmoid and moe.num_experts < 2,
                "moe.group_top_k": groups and not sigmoid,
                "moe.group_score_k": groups and sigmoid and group_score_k(recipe) != 2,
                "moe.shared_width": moe.shared_width and not (sigmoid or self.gated_shared_expert),
                "moe.shared_gate": moe.shared_gate and sigmoid,
                "moe.linear_bias": moe.linear_bias,
                "moe.latent_size": moe.latent_size,
            }
        for key in filter(blocked.get, blocked):
            yield f"{key}={str(functools.reduce(getattr, key.split('.'), recipe)).lower()}"
        if (model.latent_attention is not None) != self.latent_attention:
            yield "latent attention" if model.latent_attention else "attention that is not latent"
        if biased and not sigmoid:
            yield "a selection bias"

    def completed(self, recipe: Recipe) -> Recipe:
        """`recipe` with the parts that this architecture always has. Zero weights make them do nothing."""
        # These two may follow the shared expert's width, and must stay as they were.
        model = dataclasses.replace(recipe.model, dense_width=recipe.dense_width)
        moe = dataclasses.replace(recipe.moe, merge=recipe.moe.scales)
        if self.qkv_bias:
            model = dataclasses.replace(model, qkv_bias=True)
        if self.gated_shared_expert:
            moe = dataclasses.replace(moe, shared_gate=True, shared_width=moe.shared_width or 128)
        if self.router == "sigmoid":  # Its shared expert is as wide as a whole number of routed ones.
            count = max(-(-moe.shared_width // moe.expert_width), 1)
            moe = dataclasses.replace(moe, shared_width=count * moe.expert_width)
        return dataclasses.replace(recipe, model=model, moe=moe)


class _OwnClass(Architecture):
    """The class in modeling_moe_plugin.py, which an export carries along."""

    def obstacles(self, recipe: Recipe, biased: bool) -> Iterator[str]:
        if recipe.moe.score not in ("softmax", "topk_softmax", "sigmoid", "sqrtsoftplus"):
            yield f"moe.score={recipe.moe.score}"
        if recipe.moe.registered_experts:
            yield f"moe.experts={recipe.moe.experts}"
        if recipe.moe.activation not in HIDDEN_ACTS | OWN_ACTS:
            yield f"moe.activation={recipe.moe.activation}"


OWN_CLASS = _OwnClass("moe_plugin", "MoePluginForCausalLM", router=None)
_WIDTH = "intermediate_size"
BUILT_IN = {
    architecture.name: architecture
    for architecture in (
        Architecture(
            "mixtral",
            "MixtralForCausalLM",
            "softmax",
            norm_eps=1e-5,
            rope_base=1e6,
            width_field=_WIDTH,
            sliding_window=True,
            always_normalizes=True,
        ),
        Architecture(
            "qwen3_moe", "Qwen3MoeForCausalLM", "softmax", qk_norm=True, dense_layers=True, sliding_window=True
        ),
        Architecture(
            "olmoe",
            "OlmoeForCausalLM",
            "softmax",
            norm_eps=1e-5,
            balance_coeff=1e-2,
            width_field=_WIDTH,
            qk_norm="across_heads",
        ),
        Architecture(
            "qwen2_moe", "Qwen2MoeForCausalLM", "softmax", qkv_bias=True, dense_layers=True, gated_shared_expert=True
        ),
        Architecture(
            "flex_olmo",
            "FlexOlmoForCausalLM",
            "softmax",
            rope_base=5e5,
            balance_coeff=1e-2,
            width_field=_WIDTH,
            qk_norm="across_heads",
            post_norm=True,
        ),
        Architecture(
            "glm4_moe",
            "Glm4MoeForCausalLM",
            "sigmoid",
            norm_eps=1e-5,
            qk_norm=None,
            qkv_bias=None,
            dense_layers=True,
            partial_rope=True,
        ),
        Architecture("deepseek_v3", "DeepseekV3ForCausalLM", "sigmoid", dense_layers=True, latent_attention=True),
        Architecture("llama", "LlamaForCausalLM", None),
        Architecture("mistral", "MistralForCausalLM", None, sliding_window=True),
        Architecture("qwen2", "Qwen2ForCausalLM", None, qkv_bias=True),
        Architecture("qwen3", "Qwen3ForCausalLM", None, qk_norm=True),
        Architecture("olmo2", "Olmo2ForCausalLM", None, norm_eps=1e-5, qk_norm="across_heads", post_norm=True),
    )
}
ARCHITECTURES = BUILT_IN | {OWN_CLASS.name: OWN_CLASS}


def group_score_k(recipe: Recipe) -> int:
    return recipe.moe.group_score_k or recipe.moe.top_k // recipe.moe.group_top_k


def architecture_for(recipe: Recipe, name: str | None, biased: bool = False) -> Architecture:
    """The named architecture, or else the first, that computes what `recipe`'s model does."""
    obstacles = {other: ", ".join(each.obstacles(recipe, biased)) for other, each in ARCHITECTURES.items()}
    fitting = [other for other in obstacles if not obstacles[other]]
    if unknown := obstacles[OWN_CLASS.name]:
        raise ConfigError(f"This model cannot be exported: {unknown} is your own code, which no architecture has.")
    if name is not None and obstacles[name]:
        raise ConfigError(f"{name} cannot represent {obstacles[name]}; use --architecture {fitting[0]}.")
    return ARCHITECTURES[name or fitting[0]]
