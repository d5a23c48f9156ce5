"""The sums that one layer keeps on the device, and their places in the one buffer that an interval reduces."""

import math
from collections.abc import Mapping
from typing import Any

from moe_plugin.diagnostics.files import Layer
from moe_plugin.diagnostics.names import BATCH, DISPATCH, EXTREMES, LENDING, POSITION_BINS, TERMS

Shapes = dict[str, tuple[int, ...]]


def local_shapes(num_experts: int) -> Shapes:
    """Sums to which every rank adds. All are fp64, which counts exactly up to 2⁵³."""
    return {
        "tokens": (5,),  # valid tokens; their margin, Σp², Σr²; those with non-finite scores
        "requested": (num_experts,),
        "dropped": (num_experts,),
        "mass": (num_experts,),
        "batches": (1 + len(BATCH),),  # their number, then each metric
        "dispatches": (1 + len(DISPATCH),),
        "loans": (1 + len(LENDING),),
        "lost": (4,),  # tokens that lose any route and all; weight lost; weight selected
        "places": (2, POSITION_BINS),  # requested and dropped routes
        "terms": (3, len(TERMS)),  # steps, losses, weighted losses
        "swing": (2,),  # pairs of consecutive steps; the products of their loads' deviations
        "moves": (2,),  # pairs of consecutive bias moves; those that reverse
    }


def reduced_shapes(layer: Layer, holders: int, sampled: bool) -> Shapes:
    """What is not a sum has a row for each of the `holders` ranks, or one writer, so that one all-reduce serves all."""
    return local_shapes(layer.num_experts) | {
        "traffic": (layer.ranks, layer.ranks),
        "dropped_by_source": (layer.ranks,),
        "bias": (2, layer.num_experts),  # at the interval's start and end
        "widths": (2,),  # Eq. 85 is widths[0] · Σr² + widths[1]
        "extremes": (holders, len(EXTREMES)),
        "times": (holders, 4),  # which expert group, from 1, or 0 if untimed; dispatch, expert and combine ms
        "sample": (2 if sampled else 0, layer.ranks, layer.num_experts),
    }


def total_size(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


def views(flat: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Named parts of the start of the last axis of a tensor or an array."""
    parts, start = {}, 0
    for name, shape in shapes.items():
        parts[name] = flat[..., start : (start := start + math.prod(shape))].reshape(*flat.shape[:-1], *shape)
    return parts
