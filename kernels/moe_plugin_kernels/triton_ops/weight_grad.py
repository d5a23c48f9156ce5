"""The weight gradients, which reduce over each expert's rows. One program owns each tile of the result."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..matrices import Matrices, Placement
from ..slots import SlotOrder
from .blocks import load_rows, locate, rows_layout, split_columns
from .launch import Launcher, cdiv
from .schedule import expert_by_load, tile_coordinates
from .tilings import Tiling, choose_tiling


def weight_grad(
    grad: Tensor,
    rows: Tensor,
    slots: SlotOrder,
    schedule: Tensor,
    lowest: int,
    out: Matrices,
    add: bool,
    candidate: str,
) -> None:
    """[R,M] and [R,N]: write grad[rows of e].T @ rows[rows of e] to `out`, or add it, for experts from `lowest` on.

    `out` may have another dtype than the operands; each element is rounded to it once.
    """
    if rows.shape[0] == 0:
        for piece in () if add else out.pieces:
            piece.zero_()
        return
    tiling = choose_tiling("weight_grad", candidate, grad, rows)
    base, table, placement = out.locate()
    # Tiles differ in cost with their expert's load, so the hardware deals them out, the heaviest expert's first.
    grid = cdiv(out.height, tiling.m) * cdiv(out.width, tiling.n), slots.experts
    _launcher(tiling, placement, add)(grid, base, table, grad, rows, slots.offsets, schedule, lowest, out.count)


@functools.cache
def _launcher(tiling: Tiling, out: Placement, add: bool) -> Launcher:
    layouts = {
        "grad": rows_layout(out.height, tiling, tiling.k, tiling.m),
        "rows": rows_layout(out.width, tiling, tiling.k, tiling.n),
    }
    sizes = {"M": out.height, "N": out.width, "UNIT": out.unit}
    return Launcher(_weight_grad, layouts, ACCUMULATE=add, **sizes, **tiling.constants())


@triton.jit(do_not_specialize=["lowest", "experts"], do_not_specialize_on_alignment=["offsets"])
def _weight_grad(
    out: tl.tensor,  # [M,N] an expert, always a pointer: a view into DDP's buffer may have any alignment
    table: tl.tensor,
    grad: tl.tensor,  # [R,M]
    rows: tl.tensor,  # [R,N]
    offsets: tl.tensor,
    schedule: tl.tensor,
    lowest: tl.tensor,
    experts: tl.tensor,  # in `out`
    M: tl.constexpr,
    N: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    UNIT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    expert = expert_by_load(schedule, tl.program_id(1))
    first = tl.load(offsets + expert)
    count = tl.load(offsets + expert + 1) - first
    if (expert < lowest) | (expert >= lowest + experts) | ((count == 0) & ACCUMULATE):
        return
    row_tile, column_tile = tile_coordinates(tl.program_id(0), (M + BM - 1) // BM, (N + BN - 1) // BN)

    # Both operands are zero past the group's end; one would not do, since 0 · NaN is NaN.
    total = tl.zeros((BM, BN), tl.float32)
    for skip in range(0, count, BK):
        left = load_rows(grad, first, count, skip, row_tile * BM, M, M, BK, BM, TMA)
        right = load_rows(rows, first, count, skip, column_tile * BN, N, N, BK, BN, TMA)
        total = tl.dot(left.T, right, total, input_precision=PRECISION)

    parts = split_columns(total, PARTS)
    i = row_tile * BM + tl.arange(0, BM)[:, None]
    targets = out + locate(table, expert - lowest, M * N, UNIT) + i.to(tl.int64) * N
    for part in tl.static_range(PARTS):
        j = column_tile * BN + part * (BN // PARTS) + tl.arange(0, BN // PARTS)[None, :]
        inside = (i < M) & (j < N)
        value = parts[part]
        if ACCUMULATE:
            value += tl.load(targets + j, inside).to(tl.float32)
        tl.store(targets + j, value.to(out.dtype.element_ty), inside)
