"""What each Hugging Face architecture can represent."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from moe_plugin import ConfigError
from moe_plugin_recipes.recipe import Recipe

HIDDEN_ACTS = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}


@dataclass(frozen=True)
class Architecture:
    name: str  # `model_type` in config.json, and also the preset's name
    model_class: str
    qk_norm: bool | Literal["across_heads"]
    width_field: str  # of an expert
    norm_eps: float  # This and the next two stand in where config.json is silent.
    rope_base: float
    balance_coeff: float = 1e-3
    dense_layers: bool = False
    sliding_window: bool = False
    always_normalizes: bool = False
    shared_expert: bool = False  # It comes with a learned gate, and with biases on Q, K and V.

    def obstacles(self, recipe: Recipe) -> Iterator[str]:
        """The settings of `recipe` that this architecture, unlike some other, has no place for."""
        model, moe = recipe.model, recipe.moe
        blocked = {
            "model.qk_norm": model.qk_norm != self.qk_norm,
            "model.head_dim": self.qk_norm == "across_heads" and model.query_width != model.hidden_size,
            "model.dense_layers": model.dense_layers and not self.dense_layers,
            "model.sliding_window": model.sliding_window and not self.sliding_window,
            "model.qkv_bias": model.qkv_bias and not self.shared_expert,
            "moe.shared_width": moe.shared_width and not self.shared_expert,
            "moe.normalize": self.always_normalizes and not moe.normalize,
        }
        for key in filter(blocked.get, blocked):
            section, name = key.split(".")
            yield f"{key}={str(getattr(getattr(recipe, section), name)).lower()}"

    def completed(self, recipe: Recipe) -> Recipe:
        """`recipe` with the parts that this architecture always has. Zero weights make them do nothing."""
        if not self.shared_expert:
            return recipe
        model = dataclasses.replace(recipe.model, qkv_bias=True, dense_width=recipe.dense_width)
        moe = dataclasses.replace(recipe.moe, shared_gate=True, shared_width=recipe.moe.shared_width or 128)
        return dataclasses.replace(recipe, model=model, moe=moe)


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture(
            "mixtral",
            "MixtralForCausalLM",
            qk_norm=False,
            width_field="intermediate_size",
            norm_eps=1e-5,
            rope_base=1e6,
            sliding_window=True,
            always_normalizes=True,
        ),
        Architecture(
            "qwen3_moe",
            "Qwen3MoeForCausalLM",
            qk_norm=True,
            width_field="moe_intermediate_size",
            norm_eps=1e-6,
            rope_base=1e4,
            dense_layers=True,
            sliding_window=True,
        ),
        Architecture(
            "olmoe",
            "OlmoeForCausalLM",
            qk_norm="across_heads",
            width_field="intermediate_size",
            norm_eps=1e-5,
            rope_base=1e4,
            balance_coeff=1e-2,
        ),
        Architecture(
            "qwen2_moe",
            "Qwen2MoeForCausalLM",
            qk_norm=False,
            width_field="moe_intermediate_size",
            norm_eps=1e-6,
            rope_base=1e4,
            dense_layers=True,
            shared_expert=True,
        ),
    )
}


def architecture_for(recipe: Recipe, name: str | None) -> Architecture:
    """The named architecture, or else the first, that computes what `recipe`'s model does."""
    moe = recipe.moe
    common = {
        f"moe.score={moe.score}": moe.score == "sigmoid",
        f"moe.group_top_k={moe.group_top_k}": moe.group_top_k < moe.num_groups,
        f"moe.activation={moe.activation}": moe.activation not in HIDDEN_ACTS,
    }
    if settings := ", ".join(filter(common.get, common)):
        raise ConfigError(f"This model cannot be exported: none of {', '.join(ARCHITECTURES)} has {settings}.")
    obstacles = {other: ", ".join(architecture.obstacles(recipe)) for other, architecture in ARCHITECTURES.items()}
    fitting = [other for other in obstacles if not obstacles[other]]
    if not fitting:
        reasons = "; ".join(f"{other} cannot represent {settings}" for other, settings in obstacles.items())
        raise ConfigError(f"This model cannot be exported: {reasons}.")
    if name is not None and obstacles[name]:
        raise ConfigError(f"{name} cannot represent {obstacles[name]}; use --architecture {fitting[0]}.")
    return ARCHITECTURES[name or fitting[0]]
