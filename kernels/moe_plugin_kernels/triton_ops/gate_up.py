"""The first product: gathers its rows as it loads them, and applies SwiGLU and the route weight in its epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder
from .blocks import halve_columns, load_weights, rows_argument, split_columns, store_rows, weights_argument
from .launch import choose_tiling, on_device_of, persistent_grid
from .schedule import read_tile, schedule_tiles


def gate_up(x: Tensor, weights: Tensor, w1: Tensor, slots: SlotOrder, *, keep: bool) -> tuple[Tensor | None, Tensor]:
    """The pre-activations [R,2I], if `keep`, and weight · silu(gate) · up [R,I]. Spare rows are undefined."""
    rows, width = slots.order.shape[0], w1.shape[1] // 2
    pre = x.new_empty(rows, 2 * width) if keep else None
    hidden = x.new_empty(rows, width)
    tiling = choose_tiling("gate_up", x, w1, hidden)
    if rows == 0 or weights.numel() == 0:
        return pre, hidden

    schedule, bound = schedule_tiles(slots, tiling.m)
    block = tiling.m, tiling.n // 2 // tiling.parts
    gate, up = (None, None) if pre is None else (rows_argument(half, tiling, *block) for half in pre.chunk(2, dim=1))
    with on_device_of(x):
        _gate_up[persistent_grid(bound * triton.cdiv(width, tiling.n // 2), tiling, x.device)](
            x,
            weights,
            weights_argument(w1.view(-1, width, x.shape[1]), tiling, transpose=True, stack=2),
            slots.order,
            schedule,
            gate,
            up,
            rows_argument(hidden, tiling, *block),
            H=x.shape[1],
            WIDTH=width,
            J=weights.shape[1],
            **tiling.arguments(x.dtype),
        )
    return pre, hidden


@triton.jit(do_not_specialize_on_alignment=["weights", "order"])
def _gate_up(
    x: tl.tensor,  # [S,H], always a pointer: Hopper's TMA cannot gather
    weights: tl.tensor,  # [S,J]
    w1: tl.tensor,  # [2E,I,H]
    order: tl.tensor,
    schedule: tl.tensor,
    gate_out: tl.tensor,  # [R,I] with a row stride of 2I, or None
    up_out: tl.tensor,  # likewise
    hidden: tl.tensor,  # [R,I]
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    J: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    HALF: tl.constexpr = BN // 2
    COLUMN_TILES: tl.constexpr = (WIDTH + HALF - 1) // HALF
    row_tiles = tl.load(schedule)
    # Flattening this loop would make the gathered loads synchronous.
    for tile in range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0)):
        expert, first, count, column_tile = read_tile(schedule, tile, row_tiles, COLUMN_TILES)
        # Rows past the group's end repeat its last one, so that the loads need no row mask. They are not stored.
        slot = tl.load(order + first + tl.minimum(tl.arange(0, BM), count - 1))
        weight = tl.load(weights + slot)[:, None]
        sources = x + (slot // J).to(tl.int64)[:, None] * H

        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, H, BK):
            j = k + tl.arange(0, BK)[None, :]
            left = tl.load(sources + j) if H % BK == 0 else tl.load(sources + j, j < H, 0.0)
            right = load_weights(w1, expert, k, column_tile * HALF, H, WIDTH, BK, BN, True, 2, TMA)
            total = tl.dot(left, right, total, input_precision=PRECISION)

        # Activate the rounded values, which are all that backward will see.
        gates, ups = halve_columns(total.to(x.dtype.element_ty))
        gates, ups = split_columns(gates, PARTS), split_columns(ups, PARTS)
        for part in tl.static_range(PARTS):
            column = column_tile * HALF + part * (HALF // PARTS)
            if gate_out is not None:
                store_rows(gate_out, first, count, column, gates[part], WIDTH, 2 * WIDTH, TMA)
                store_rows(up_out, first, count, column, ups[part], WIDTH, 2 * WIDTH, TMA)
            gate, up = gates[part].to(tl.float32), ups[part].to(tl.float32)
            store_rows(hidden, first, count, column, gate * tl.sigmoid(gate) * up * weight, WIDTH, WIDTH, TMA)
