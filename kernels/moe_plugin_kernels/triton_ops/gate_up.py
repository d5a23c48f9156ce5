"""The first product: gathers its rows as it loads them, and applies the activation and the route weight after."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from ..activation import Activation
from ..matrices import Matrices
from ..slots import SlotOrder
from .activation import fast_forward, forward
from .blocks import halve_columns, load_weights, locate, rows_argument, split_columns, store_rows, weights_argument
from .launch import cdiv, launch
from .schedule import count_tiles, grid_of, read_tile
from .tilings import choose_tiling


def gate_up(
    x: Tensor,
    weights: Tensor,
    w1: Matrices,
    b1: Tensor | None,
    slots: SlotOrder,
    schedule: Tensor,
    kind: Activation,
    keep: bool,
    candidate: str,
) -> tuple[Tensor | None, Tensor]:
    """The pre-activations [R,2I] or [R,I], if `keep`, and the weighted activations [R,I]. Spare rows are undefined."""
    rows, halves = slots.order.shape[0], kind.halves
    width = w1.height // halves
    pre = x.new_empty(rows, w1.height) if keep else None
    hidden = x.new_empty(rows, width)
    base, table, unit = w1.located
    tiling = choose_tiling("gate_up", candidate, x, base, hidden, unit=unit)
    if rows == 0 or weights.numel() == 0:
        return pre, hidden

    if not kind.gated and tiling.tma:  # Each store is staged in shared memory, and would be twice as wide.
        tiling = replace(tiling, parts=2 * tiling.parts)
    block = tiling.m, tiling.n // halves // tiling.parts
    kept = [None] if pre is None else [rows_argument(half, tiling, *block) for half in pre.chunk(halves, dim=1)]
    launch(
        _gate_up,
        grid_of(slots, tiling, cdiv(width, tiling.n // halves)),
        x,
        weights,
        weights_argument(w1, tiling, transpose=True, stack=halves),
        table,
        b1,
        slots.order,
        schedule,
        kept[0],
        kept[-1] if kind.gated else None,
        rows_argument(hidden, tiling, *block),
        H=w1.width,
        WIDTH=width,
        J=weights.shape[1],
        KIND=kind,
        UNIT=unit,
        PTX=tiling.uses_ptx(x.dtype),
        **tiling.arguments(x.dtype),
    )
    return pre, hidden


@triton.jit(do_not_specialize_on_alignment=["weights", "order"])
def _gate_up(
    x: tl.tensor,  # [S,H], always a pointer: Hopper's TMA cannot gather
    weights: tl.tensor,  # [S,J]
    w1: tl.tensor,  # [2,I,H] an expert, or [1,I,H] without a gate
    table: tl.tensor,
    b1: tl.tensor,  # [E,2I] or [E,I], or None
    order: tl.tensor,
    schedule: tl.tensor,
    gate_out: tl.tensor,  # [R,I] within the pre-activations, or None
    up_out: tl.tensor,  # likewise
    hidden: tl.tensor,  # [R,I]
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    J: tl.constexpr,
    KIND: tl.constexpr,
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
            within = column_tile * HALF + lane % HALF
            total += tl.load(b1 + (expert * HALVES + lane // HALF) * WIDTH + within, within < WIDTH, 0.0).to(tl.float32)
        for k in range(0, H, BK):
            j = k + tl.arange(0, BK)[None, :]
            left = tl.load(sources + j) if H % BK == 0 else tl.load(sources + j, j < H, 0.0)
            right = load_weights(w1, expert, start, k, column_tile * HALF, H, WIDTH, BK, BN, True, HALVES, TMA)
            total = tl.dot(left, right, total, input_precision=PRECISION)

        # Activating the rounded values would make the compiler round them one at a time, and not in pairs.
        gates, ups = halve_columns(total) if KIND.gated else (total, total)
        gates, ups = split_columns(gates, PARTS), split_columns(ups, PARTS)
        for part in tl.static_range(PARTS):
            column = column_tile * HALF + part * (HALF // PARTS)
            if gate_out is not None:
                store_rows(gate_out, first, count, column, gates[part], WIDTH, HALVES * WIDTH, TMA)
            if up_out is not None:
                store_rows(up_out, first, count, column, ups[part], WIDTH, HALVES * WIDTH, TMA)
            value = fast_forward(gates[part], ups[part], KIND) if PTX else forward(gates[part], ups[part], KIND)
            store_rows(hidden, first, count, column, value * weight, WIDTH, WIDTH, TMA)
