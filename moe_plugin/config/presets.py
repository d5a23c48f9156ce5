"""How published models score, select and merge. Nothing here imports PyTorch."""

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
PRESETS: dict[str, dict[str, Any]] = {
    "mixtral": _PLAIN,
    "qwen2_moe": _PLAIN | {"normalize": False, "shared_gate": True},
    "qwen3_moe": _PLAIN,
    "olmoe": _PLAIN | {"normalize": False},
    "deepseek_v3": _PLAIN
    | {
        "score": "sigmoid",
        "num_groups": 8,
        "group_top_k": 4,
        "group_score_k": 2,
        "merge": {"routed": 2.5},
        "bias": {"rate": 1e-3},
    },
    "olmo_core": _PLAIN | {"merge": "olmo"},
}
PRESET_KEYS = tuple(_PLAIN)


def preset(name: str, /, **options: Any) -> MoEConfig:
    """The `MoEConfig` with a published model's routing and merge. `options` give the shape, and win over the preset.

    Args:
        name: `mixtral`, `qwen2_moe`, `qwen3_moe`, `olmoe`, `deepseek_v3` or `olmo_core`, in any case and with - or _.
    """
    return build(MoEConfig, with_preset(name, options))


def with_preset(name: object, options: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """The preset's options under `options`. A mapping, such as `bias`, is merged key by key."""
    if (known := str(name).lower().replace("-", "_")) not in PRESETS:
        raise ConfigError(f"{path}preset={name!r} is unknown. {nearest(known, PRESETS)}")
    merged = PRESETS[known] | dict(options)
    for key, value in PRESETS[known].items():
        if isinstance(value, Mapping) and isinstance(merged[key], Mapping):
            merged[key] = {**value, **merged[key]}
    return merged
