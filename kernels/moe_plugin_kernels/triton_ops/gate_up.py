"""The first product: gathers its rows as it loads them, and applies the activation and the route weight after."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..activation import Activation
from ..matrices import Matrices, Placement
from ..slots import SlotOrder
from .activation import fast_forward, forward
from .blocks import (
    alternate_columns,
    gates_and_ups,
    halve_columns,
    halves_layouts,
    load_weights,
    locate,
    rows_layout,
    split_columns,
    store_rows,
    weights_layout,
)
from .launch import Launcher
from .schedule import count_tiles, grid_of, read_tile
from .tilings import INTERLEAVED_PART, Tiling, choose_tiling


def gate_up(
    x: Tensor,
    weights: Tensor,
    w1: Matrices,
    b1: Tensor | None,
    slots: SlotOrder,
    schedule: Tensor,
    kind: Activation,
    keep: bool,
    transposed: bool,
    candidate: str,
) -> tuple[Tensor | None, Tensor]:
    """The pre-activations [R,2I] or [R,I], if `keep`, and the weighted activations [R,I]. Spare rows are undefined."""
    base, table, placement = w1.locate()
    rows, height = slots.order.shape[0], w1.width if transposed else w1.height
    pre = x.new_empty(rows, height) if keep else None
    hidden = x.new_empty(rows, height // kind.halves)
    tiling = choose_tiling("gate_up", candidate, x, base, hidden, unit=placement.unit)
    if rows and weights.numel():
        launcher = _launcher(tiling, placement, weights.shape[1], kind, keep, transposed, tiling.uses_ptx(x.dtype))
        kept = (None, None) if pre is None else gates_and_ups(pre, kind)
        grid = grid_of(slots, tiling, height)
        launcher(grid, x, weights, base, table, b1, slots.order, schedule, *kept, hidden)
    return pre, hidden


@functools.cache
def _launcher(
    tiling: Tiling, w1: Placement, per_row: int, kind: Activation, keep: bool, transposed: bool, ptx: bool
) -> Launcher:
    halves = kind.halves
    hidden, width = (w1.height, w1.width // halves) if transposed else (w1.width, w1.height // halves)
    if not kind.gated and tiling.tma:  # Each store is staged in shared memory, and would be twice as wide.
        tiling = tiling._replace(parts=2 * tiling.parts)
    if kind.interleaved and tiling.tma:
        tiling = tiling._replace(parts=tiling.n // 2 // INTERLEAVED_PART)
    block = tiling.m, tiling.n // halves // tiling.parts
    gates, ups = halves_layouts(width, kind, tiling, *block) if keep else (None, None)
    if transposed and kind.gated and not kind.interleaved:
        matrices = weights_layout(w1, tiling._replace(n=tiling.n // 2), transpose=False)
    else:
        matrices = weights_layout(w1, tiling, transpose=not transposed, stack=1 if kind.interleaved else halves)
    layouts = {"w1": matrices, "gate_out": gates, "up_out": ups, "hidden": rows_layout(width, tiling, *block)}
    sizes = {"H": hidden, "WIDTH": width, "J": per_row, "UNIT": w1.unit}
    return Launcher(_gate_up, layouts, KIND=kind, TRANSPOSED=transposed, PTX=ptx, **sizes, **tiling.constants())


@triton.jit(do_not_specialize_on_alignment=["weights", "order"])
def _gate_up(
    x: tl.tensor,  # [S,H], always a pointer: Hopper's TMA cannot gather
    weights: tl.tensor,  # [S,J]
    w1: tl.tensor,  # [2I,H] an expert, or [I,H] without a gate; the other way round if TRANSPOSED
    table: tl.tensor,
    b1: tl.tensor,  # [E,2I] or [E,I], or None
    order: tl.tensor,
    schedule: tl.tensor,
    gate_out: tl.tensor,  # as `gates_and_ups` gives the pre-activations, or None
    up_out: tl.tensor,  # likewise
    hidden: tl.tensor,  # [R,I]
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    J: tl.constexpr,
    KIND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    UNIT: tl.constexpr,
    PTX: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = KIND.halves
    HALF: tl.constexpr = BN // HALVES
    COLUMN_TILES: tl.constexpr = (WIDTH + HALF - 1) // HALF
    # A tile's gates and ups come from two places in the matrix. No one block of a transposed matrix can hold both.
    STACK: tl.constexpr = 1 if KIND.interleaved else HALVES
    TWO_DOTS: tl.constexpr = TRANSPOSED and STACK == 2
    RUN: tl.constexpr = BN // STACK  # a tile's neighbouring columns
    N: tl.constexpr = HALVES * WIDTH // STACK
    row_tiles = count_tiles(schedule, BM)
    # Flattening this loop would make the gathered loads synchronous.
    for tile in range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0)):
        expert, first, count, column_tile = read_tile(schedule, tile, row_tiles, COLUMN_TILES, BM)
        start = locate(table, expert, HALVES * WIDTH * H, UNIT)
        # Rows past the group's end repeat its last one, so that the loads need no row mask. They are not stored.
        slot = tl.load(order + first + tl.minimum(tl.arange(0, BM), count - 1))
        weight = tl.load(weights + slot)[:, None]
        sources = x + (slot // J).to(tl.int64)[:, None] * H

        total = tl.zeros((BM, BN), tl.float32)
        if b1 is not None:  # Added first, it holds no registers in the epilogue.
            lane = tl.arange(0, BN)[None, :]
            within = column_tile * RUN + lane % RUN
            total += tl.load(b1 + (expert * STACK + lane // RUN) * N + within, within < N, 0.0).to(tl.float32)
        if TWO_DOTS:
            gates, ups = halve_columns(total)
        for k in range(0, H, BK):
            j = k + tl.arange(0, BK)[None, :]
            left = tl.load(sources + j) if H % BK == 0 else tl.load(sources + j, j < H, 0.0)
            if TWO_DOTS:  # Past the last gate lie up values, whose results are not stored.
                right = load_weights(w1, expert, start, k, column_tile * RUN, H, 2 * N, BK, RUN, False, 1, TMA)
                gates = tl.dot(left, right, gates, input_precision=PRECISION)
                right = load_weights(w1, expert, start, k, N + column_tile * RUN, H, 2 * N, BK, RUN, False, 1, TMA)
                ups = tl.dot(left, right, ups, input_precision=PRECISION)
            else:
                right = load_weights(w1, expert, start, k, column_tile * RUN, H, N, BK, BN, not TRANSPOSED, STACK, TMA)
                total = tl.dot(left, right, total, input_precision=PRECISION)

        # Activating the rounded values would make the compiler round them one at a time, and not in pairs.
        if KIND.interleaved:
            pairs = split_columns(total, PARTS)
        else:
            if not TWO_DOTS:
                gates, ups = halve_columns(total) if KIND.gated else (total, total)
            gates, ups = split_columns(gates, PARTS), split_columns(ups, PARTS)
        for part in tl.static_range(PARTS):
            column = column_tile * HALF + part * (HALF // PARTS)
            gate, up = alternate_columns(pairs[part]) if KIND.interleaved else (gates[part], ups[part])
            if gate_out is not None and KIND.interleaved:
                store_rows(gate_out, first, count, 2 * column, pairs[part], N, N, TMA)
            elif gate_out is not None:
                store_rows(gate_out, first, count, column, gate, WIDTH, HALVES * WIDTH, TMA)
            if up_out is not None:
                store_rows(up_out, first, count, column, up, WIDTH, HALVES * WIDTH, TMA)
            value = fast_forward(gate, up, KIND) if PTX else forward(gate, up, KIND)
            store_rows(hidden, first, count, column, value * weight, WIDTH, WIDTH, TMA)
