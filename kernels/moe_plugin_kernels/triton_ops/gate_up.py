"""The first product: gathers its rows as it loads them, and applies the activation and the route weight after."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from ..activation import Activation
from ..matrices import Matrices
from ..slots import SlotOrder
from .activation import fast_forward, forward
from .blocks import (
    alternate_columns,
    halve_columns,
    halves_argument,
    load_weights,
    locate,
    rows_argument,
    split_columns,
    store_rows,
    weights_argument,
)
from .launch import cdiv, launch
from .schedule import count_tiles, grid_of, read_tile
from .tilings import INTERLEAVED_PART, choose_tiling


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
    rows, halves = slots.order.shape[0], kind.halves
    width = (w1.width if transposed else w1.height) // halves
    pre = x.new_empty(rows, halves * width) if keep else None
    hidden = x.new_empty(rows, width)
    base, table, unit = w1.located
    tiling = choose_tiling("gate_up", candidate, x, base, hidden, unit=unit)
    if rows == 0 or weights.numel() == 0:
        return pre, hidden

    if not kind.gated and tiling.tma:  # Each store is staged in shared memory, and would be twice as wide.
        tiling = replace(tiling, parts=2 * tiling.parts)
    if kind.interleaved and tiling.tma:
        tiling = replace(tiling, parts=tiling.n // 2 // INTERLEAVED_PART)
    block = tiling.m, tiling.n // halves // tiling.parts
    kept = (None, None) if pre is None else halves_argument(pre, kind, tiling, *block)
    if transposed and kind.gated and not kind.interleaved:
        matrices = weights_argument(w1, replace(tiling, n=tiling.n // 2), transpose=False)
    else:
        matrices = weights_argument(w1, tiling, transpose=not transposed, stack=1 if kind.interleaved else halves)
    launch(
        _gate_up,
        grid_of(slots, tiling, cdiv(width, tiling.n // halves)),
        x,
        weights,
        matrices,
        table,
        b1,
        slots.order,
        schedule,
        *kept,
        rows_argument(hidden, tiling, *block),
        H=x.shape[1],
        WIDTH=width,
        J=weights.shape[1],
        KIND=kind,
        TRANSPOSED=transposed,
        UNIT=unit,
        PTX=tiling.uses_ptx(x.dtype),
        **tiling.arguments(x.dtype),
    )
    return pre, hidden


@triton.jit(do_not_specialize_on_alignment=["weights", "order"])
def _gate_up(
    x: tl.tensor,  # [S,H], always a pointer: Hopper's TMA cannot gather
    weights: tl.tensor,  # [S,J]
    w1: tl.tensor,  # [2I,H] an expert, or [I,H] without a gate; the other way round if TRANSPOSED
    table: tl.tensor,
    b1: tl.tensor,  # [E,2I] or [E,I], or None
    order: tl.tensor,
    schedule: tl.tensor,
    gate_out: tl.tensor,  # as `halves_argument` gives the pre-activations, or None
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
