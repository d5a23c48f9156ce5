"""How published models score, select, activate and merge. Nothing here imports PyTorch."""

from collections.abc import Mapping
from typing import Any

from moe_plugin.config.fields import build
from moe_plugin.config.options import MoEConfig
from moe_plugin.errors import ConfigError, nearest

_PLAIN: dict[str, Any] = {
    "score": "softmax",
    "normalize": True,
    "num_groups": 1,
    "group_top_k": 1,
    "group_score_k": None,
    "merge": "routed_unit_sum",
    "shared_gate": False,
    "bias": {},
}
_SIGMOID = _PLAIN | {"score": "sigmoid", "merge": {"routed": 2.5}, "bias": {"rate": 1e-3}}
PRESETS: dict[str, dict[str, Any]] = {
    "mixtral": _PLAIN,
    "qwen2_moe": _PLAIN | {"normalize": False, "shared_gate": True},
    "qwen3_moe": _PLAIN,
    "olmoe": _PLAIN | {"normalize": False},
    "deepseek_v3": _SIGMOID | {"num_groups": 8, "group_top_k": 4, "group_score_k": 2},
    "olmo_core": _PLAIN | {"merge": "olmo"},
    "deepseek_v4": _SIGMOID
    | {"score": "sqrtsoftplus", "merge": {"routed": 1.5}, "activation": "swiglu", "activation_clamp": 10.0},
    "glm": _SIGMOID,
    "nemotron_3": _SIGMOID | {"activation": "squared_relu"},
    "gpt_oss": _PLAIN
    | {"score": "topk_softmax", "linear_bias": True}
    | {"activation": "quick_geglu", "activation_clamp": 7.0, "activation_offset": 1.0},
    "kimi_k3": _PLAIN
    | {"score": "sigmoid", "bias": {"controller": "quantile"}, "latent_norm": True}
    | {"activation": "situ_glu", "activation_cap": 4.0, "activation_up_cap": 25.0},
}
_BOUNDS = ("activation_clamp", "activation_offset", "activation_cap", "activation_up_cap")


def preset(name: str, /, **options: Any) -> MoEConfig:
    """The `MoEConfig` with a published model's mathematics. `options` give the shape, and win over the preset.

    Args:
        name: `mixtral`, `qwen2_moe`, `qwen3_moe`, `olmoe`, `olmo_core`, `deepseek_v3`, `deepseek_v4`, `glm`,
            `gpt_oss`, `kimi_k3` or `nemotron_3`, in any case and with - or _.
    """
    return build(MoEConfig, with_preset(name, options))


def with_preset(name: object, options: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """The preset's options under `options`. A mapping, such as `bias`, is merged key by key."""
    given = _named(name, path)
    if options.get("activation", given.get("activation")) != given.get("activation"):
        given = {key: value for key, value in given.items() if key not in _BOUNDS}  # They belong to its own activation.
    merged = given | dict(options)
    for key, value in given.items():
        if isinstance(value, Mapping) and isinstance(merged[key], Mapping):
            merged[key] = {**value, **merged[key]}
    return merged


def replaced_by_preset(name: object, options: Mapping[str, Any], path: str = "") -> set[str]:
    """The keys of `options` that a preset on top of them takes over.

    Those are the ones that it sets, and all that another preset left there: a saved recipe spells its preset out.
    """
    earlier = [given for given in PRESETS.values() if _holds(options, given | {"bias": {}})]
    keys = {key for given in (_named(name, path), *earlier) for key in given}
    return options.keys() & (keys | set(_BOUNDS if "activation" in keys else ()))


def _holds(value: Any, part: Any) -> bool:
    if isinstance(part, Mapping):
        return isinstance(value, Mapping) and all(_holds(value.get(key), inner) for key, inner in part.items())
    return bool(value == part)


def _named(name: object, path: str) -> dict[str, Any]:
    if (known := str(name).lower().replace("-", "_")) not in PRESETS:
        raise ConfigError(f"{path}preset={name!r} is unknown. {nearest(known, PRESETS)}")
    return PRESETS[known]
