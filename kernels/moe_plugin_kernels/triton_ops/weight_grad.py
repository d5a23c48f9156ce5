"""The weight gradients, which reduce over each expert's rows. One program owns each tile of the result."""

import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder
from .blocks import load_rows, rows_argument, split_columns
from .launch import choose_tiling, on_device_of
from .schedule import tile_coordinates


def weight_grad(grad: Tensor, rows: Tensor, slots: SlotOrder, out: Tensor, *, accumulate: bool) -> None:
    """Write grad[rows of e].T @ rows[rows of e] to out[e], or add it: [R,M] and [R,N] → [E,M,N].

    `out` may have another dtype than the operands; each element is rounded to it once.
    """
    if rows.shape[0] == 0:
        if not accumulate:
            out.zero_()
        return
    experts, height, width = out.shape
    tiling = choose_tiling("weight_grad", grad, rows)
    with on_device_of(out):
        # Tiles differ in cost with their expert's load, so the hardware deals them out.
        _weight_grad[triton.cdiv(height, tiling.m) * triton.cdiv(width, tiling.n), experts](
            rows_argument(grad, tiling, tiling.k, tiling.m),
            rows_argument(rows, tiling, tiling.k, tiling.n),
            slots.offsets,
            out,
            M=height,
            N=width,
            ACCUMULATE=accumulate,
            **tiling.arguments(rows.dtype),
        )


@triton.jit(do_not_specialize_on_alignment=["offsets"])
def _weight_grad(
    grad: tl.tensor,  # [R,M]
    rows: tl.tensor,  # [R,N]
    offsets: tl.tensor,
    out: tl.tensor,  # [E,M,N], always a pointer: a view into DDP's buffer may have any alignment
    M: tl.constexpr,
    N: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    first = tl.load(offsets + expert)
    count = tl.load(offsets + expert + 1) - first
    if ACCUMULATE and count == 0:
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
    targets = out + (expert.to(tl.int64) * M + i) * N
    for part in tl.static_range(PARTS):
        j = column_tile * BN + part * (BN // PARTS) + tl.arange(0, BN // PARTS)[None, :]
        inside = (i < M) & (j < N)
        value = parts[part]
        if ACCUMULATE:
            value += tl.load(targets + j, inside).to(tl.float32)
        tl.store(targets + j, value.to(out.dtype.element_ty), inside)
