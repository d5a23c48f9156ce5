"""The products that lead back to the rows of x: the down projection, and the gradient of x."""

import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder
from .blocks import load_rows, load_weights, rows_argument, split_columns, store_rows, weights_argument
from .launch import choose_tiling, on_device_of, persistent_grid, row_blocks
from .schedule import read_tile, schedule_tiles
from .sum_rows import sum_rows


def project(rows: Tensor, w: Tensor, slots: SlotOrder, *, transpose: bool) -> Tensor:
    """[R,K] → [S,N]: multiply each sorted row by its expert's matrix, and sum the slots of each row.

    `w` is [E,K,N], or [E,N,K] with `transpose`.
    """
    (count, per_row), width = slots.position.shape, w.shape[1 if transpose else 2]
    if rows.shape[0] == 0 or count * per_row == 0:
        return rows.new_zeros(count, width)

    # With one slot a row there is nothing to sum, and the epilogue writes each product to its final place.
    scatter = per_row == 1
    out = rows.new_empty(count if scatter else rows.shape[0], width)
    tiling = choose_tiling("project", rows, w, out)
    schedule, bound = schedule_tiles(slots, tiling.m)
    with on_device_of(rows):
        _project[persistent_grid(bound * triton.cdiv(width, tiling.n), tiling, rows.device)](
            rows_argument(rows, tiling, tiling.m, tiling.k),
            weights_argument(w, tiling, transpose=transpose),
            slots.order if scatter else None,
            schedule,
            out if scatter else rows_argument(out, tiling, tiling.m, tiling.n // tiling.parts),
            K=rows.shape[1],
            N=width,
            TRANSPOSE=transpose,
            **tiling.arguments(rows.dtype),
        )
        if scatter:
            grid, block = row_blocks(count, width)
            _zero_unused[grid](slots.position, out, count, W=width, **block)
    return out if scatter else sum_rows(out, slots)


@triton.jit(do_not_specialize_on_alignment=["order"])
def _project(
    rows: tl.tensor,  # [R,K]
    w: tl.tensor,
    order: tl.tensor,  # None, or the row of `out` for each sorted row
    schedule: tl.tensor,
    out: tl.tensor,  # [R,N], or a pointer to [S,N] when there is an order
    K: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    row_tiles = tl.load(schedule)
    # Flattened, the next tile's loads start before this tile's epilogue.
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), flatten=TMA):
        expert, first, count, column_tile = read_tile(schedule, tile, row_tiles, COLUMN_TILES)
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            left = load_rows(rows, first, count, 0, k, K, K, BM, BK, TMA)
            right = load_weights(w, expert, k, column_tile * BN, K, N, BK, BN, TRANSPOSE, 1, TMA)
            total = tl.dot(left, right, total, input_precision=PRECISION)

        parts = split_columns(total, PARTS)
        if order is not None:
            i = tl.arange(0, BM)[:, None]
            targets = out + tl.load(order + first + i, i < count, 0).to(tl.int64) * N
        for part in tl.static_range(PARTS):
            column = column_tile * BN + part * (BN // PARTS)
            if order is None:
                store_rows(out, first, count, column, parts[part], N, N, TMA)
            else:
                j = column + tl.arange(0, BN // PARTS)[None, :]
                tl.store(targets + j, parts[part].to(out.dtype.element_ty), (i < count) & (j < N))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["position"])
def _zero_unused(
    position: tl.tensor, out: tl.tensor, count: tl.tensor, W: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    j = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    unused = tl.load(position + i, i < count, 0) < 0
    tl.store(out + i * W + j, 0.0, unused & (j < W))
