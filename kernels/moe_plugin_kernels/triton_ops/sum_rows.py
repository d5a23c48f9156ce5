import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder
from .launch import Launcher, row_block


def sum_rows(rows: Tensor, slots: SlotOrder, addend: Tensor | None = None) -> Tensor:
    """[R,W] → [S,W]: each row sums its used slots in order, and then its row of `addend`, in at least fp32."""
    (count, per_row), width = slots.position.shape, rows.shape[1]
    if rows.numel() == 0 or count * per_row == 0:
        return rows.new_zeros(count, width) if addend is None else addend.clone()
    out = rows.new_empty(count, width)
    launcher = _launcher(width, per_row, rows.dtype)
    launcher(launcher.row_grid(count, width), rows, slots.position, addend, out, count)
    return out


@functools.cache
def _launcher(width: int, per_row: int, dtype: torch.dtype) -> Launcher:
    return Launcher(_sum_rows, W=width, J=per_row, SUM=sum_type(dtype), **row_block(width))


def sum_type(dtype: torch.dtype) -> tl.dtype:
    if dtype.is_floating_point:
        return tl.float64 if dtype == torch.float64 else tl.float32
    return tl.int64 if dtype == torch.int64 else tl.int32


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["position"])
def _sum_rows(
    rows: tl.tensor,
    position: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    W: tl.constexpr,
    J: tl.constexpr,
    SUM: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    j = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    total = tl.zeros((BR, BC), SUM)
    for slot in tl.static_range(J):
        source = tl.load(position + i * J + slot, i < count, -1).to(tl.int64)
        total += tl.load(rows + source * W + j, (source >= 0) & (j < W), 0.0).to(SUM)
    if addend is not None:
        total += tl.load(addend + i * W + j, (i < count) & (j < W), 0.0).to(SUM)
    tl.store(out + i * W + j, total.to(out.dtype.element_ty), (i < count) & (j < W))
