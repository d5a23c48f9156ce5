"""The sums that one layer keeps on the device, and their layout in the buffer that is all-reduced each interval."""

import math
from collections.abc import Mapping
from typing import Any

from moe_plugin.diagnostics.files import Layer
from moe_plugin.diagnostics.names import BATCH, DISPATCH, EXTREMES, LENDING, POSITION_BINS, TERMS

Shapes = dict[str, tuple[int, ...]]


def local_shapes(num_experts: int) -> Shapes:
    """Sums to which every rank adds. All are fp64, which counts exactly up to 2⁵³."""
    return {
        "tokens": (5,),  # valid tokens; their margin, Σp², Σ weight²; those with non-finite scores
        "requested": (num_experts,),
        "dropped": (num_experts,),
        "mass": (num_experts,),  # summed scores
        "batches": (1 + len(BATCH),),  # their number, then each metric
        "dispatches": (1 + len(DISPATCH),),
        "loans": (1 + len(LENDING),),
        "lost": (4,),  # tokens that lose any route and all; weight lost; weight selected
        "places": (2, POSITION_BINS),  # requested and dropped routes, by position in the sequence
        "terms": (3, len(TERMS)),  # steps, losses, weighted losses
        "swing": (2,),  # pairs of consecutive steps; the products of their loads' deviations
        "moves": (2,),  # pairs of consecutive bias moves; those that reverse
    }


def reduced_shapes(layer: Layer, holders: int, sampled: bool) -> Shapes:
    """The layout of one layer's part of the all-reduced buffer. `holders` is the number of ranks that hold the layer.

    A value that is not a sum has a row for each rank, or is written by one rank only, so summing leaves it intact.
    """
    return local_shapes(layer.num_experts) | {
        "traffic": (layer.ranks, layer.ranks),
        "dropped_by_source": (layer.ranks,),
        "bias": (2, layer.num_experts),  # at the interval's start and end
        "widths": (2,),  # variance_ratio = widths[0] · Σ weight² + widths[1]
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
