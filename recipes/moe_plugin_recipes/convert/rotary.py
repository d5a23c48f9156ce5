"""Scaled rotary positions in transformers' terms ↔ a recipe's `model.rope_scaling`, which has Megatron's."""

import math
from typing import Any

from moe_plugin_recipes.attention import ROPE_SCALING_KEYS, RopeScaling

_THEIR_NAMES = {"original_max_positions": "original_max_position_embeddings"}


def read_scaling(given: dict[str, Any], positions: int | None, latent: bool) -> dict[str, Any] | None:
    """From `rope_parameters` without the base and the rotary fraction. Raises `ValueError` for what has no key."""
    given = {name: value for name, value in given.items() if value is not None}
    older_kind = given.pop("type", "default")
    if (kind := given.pop("rope_type", older_kind)) == "default":
        if given:
            raise ValueError(f"has {min(given)}, but no rope_type")
        return None
    if kind not in ROPE_SCALING_KEYS:
        raise ValueError(f"cannot be imported; the types that can are {', '.join(ROPE_SCALING_KEYS)}")
    names = {key: _THEIR_NAMES.get(key, key) for key in ("factor", *ROPE_SCALING_KEYS[kind])}
    attention_factor = given.pop("attention_factor", None) if kind == "yarn" else None
    scaling = {key: given.pop(name) for key, name in names.items() if name in given}
    if given:
        raise ValueError(f"has {min(given)}, which a recipe cannot express")
    if not all(isinstance(value, int | float) for value in (*scaling.values(), attention_factor or 0)):
        raise ValueError("must hold numbers")
    if kind != "linear":
        scaling.setdefault("original_max_positions", positions)
    if kind == "yarn":
        if "factor" not in scaling and positions and scaling["original_max_positions"]:
            scaling["factor"] = positions / scaling["original_max_positions"]
        factor, all_dim = scaling.get("factor", 1), scaling.get("mscale_all_dim", 0)
        if attention_factor is None and not (scaling.get("mscale") and all_dim):
            scaling.pop("mscale", None)  # transformers reads the two only as a pair.
            attention_factor = _gain(factor, 1) if all_dim else None
        if attention_factor is not None and factor > 1:
            scaling["mscale"] = (attention_factor * _gain(factor, all_dim) - 1) / (0.1 * math.log(factor))
        elif attention_factor not in (None, 1):
            raise ValueError("has an attention_factor without a factor above 1, which a recipe cannot express")
    elif latent:
        raise ValueError("cannot be imported with latent attention, which Megatron scales by YaRN only")
    return {"type": kind} | scaling


def scaling_fields(scaling: RopeScaling) -> dict[str, Any]:
    """config.json's `rope_scaling`."""
    keys = ("factor", *ROPE_SCALING_KEYS[scaling.type])
    values = {"rope_type": scaling.type} | {_THEIR_NAMES.get(key, key): getattr(scaling, key) for key in keys}
    if scaling.type == "yarn" and not (scaling.mscale and scaling.mscale_all_dim):
        del values["mscale"]
        if not scaling.mscale_all_dim:
            del values["mscale_all_dim"]
        if (scaling.mscale, scaling.mscale_all_dim) != (1, 0):
            gains = (_gain(scaling.factor, mscale) for mscale in (scaling.mscale, scaling.mscale_all_dim))
            values["attention_factor"] = next(gains) / next(gains)
    return values


def _gain(factor: float, mscale: float) -> float:
    return 0.1 * mscale * math.log(max(factor, 1)) + 1
