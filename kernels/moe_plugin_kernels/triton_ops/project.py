"""The products that lead back to the rows of x: the down projection, and the gradient of x."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..matrices import Matrices, Placement
from ..slots import SlotOrder
from .blocks import load_rows, load_weights, locate, rows_layout, split_columns, store_rows, weights_layout
from .launch import Launcher, row_block
from .schedule import count_tiles, grid_of, read_tile
from .sum_rows import sum_rows
from .tilings import Tiling, choose_tiling


def project(
    rows: Tensor,
    w: Matrices,
    slots: SlotOrder,
    schedule: Tensor,
    transpose: bool,
    addend: Tensor | None,
    candidate: str,
) -> Tensor:
    """[R,K] → [S,N]: multiply each sorted row by its expert's matrix, and sum the slots of each row and `addend`.

    A matrix is [K,N], or [N,K] with `transpose`.
    """
    (count, per_row), width = slots.position.shape, w.height if transpose else w.width
    if rows.shape[0] == 0 or count * per_row == 0:
        return sum_rows(rows.new_empty(0, width), slots, addend)

    # With one slot a row there is nothing to sum, and the epilogue writes each product to its final place.
    scatter = per_row == 1 and addend is None
    out = rows.new_empty(count if scatter else rows.shape[0], width)
    base, table, placement = w.locate()
    tiling = choose_tiling("project", candidate, rows, base, out, unit=placement.unit)
    launcher = _launcher(tiling, placement, transpose, scatter)
    launcher(grid_of(slots, tiling, width), schedule, rows, base, table, slots.order if scatter else None, out)
    if not scatter:
        return sum_rows(out, slots, addend)
    launcher = _zeroing_launcher(width)
    launcher(launcher.row_grid(count, width), slots.position, out, count)
    return out


@functools.cache
def _launcher(tiling: Tiling, w: Placement, transpose: bool, scatter: bool) -> Launcher:
    depth, width = (w.width, w.height) if transpose else (w.height, w.width)
    layouts = {
        "rows": rows_layout(depth, tiling, tiling.m, tiling.k),
        "w": weights_layout(w, tiling, transpose=transpose),
        "out": None if scatter else rows_layout(width, tiling, tiling.m, tiling.n // tiling.parts),
    }
    return Launcher(_project, layouts, K=depth, N=width, TRANSPOSE=transpose, UNIT=w.unit, **tiling.constants())


@functools.cache
def _zeroing_launcher(width: int) -> Launcher:
    return Launcher(_zero_unused, W=width, **row_block(width))


@triton.jit(do_not_specialize_on_alignment=["order"])
def _project(
    schedule: tl.tensor,
    rows: tl.tensor,  # [R,K]
    w: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,  # None, or the row of `out` for each sorted row
    out: tl.tensor,  # [R,N], or a pointer to [S,N] when there is an order
    K: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    UNIT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    row_tiles = count_tiles(schedule, BM)
    # Flattened, the next tile's loads start before this tile's epilogue.
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), flatten=TMA):
        expert, first, count, column_tile = read_tile(schedule, tile, row_tiles, COLUMN_TILES, BM)
        start = locate(table, expert, K * N, UNIT)
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            left = load_rows(rows, first, count, 0, k, K, K, BM, BK, TMA)
            right = load_weights(w, expert, start, k, column_tile * BN, K, N, BK, BN, TRANSPOSE, 1, TMA)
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
