import functools

import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder
from .launch import Launcher, row_block


def gather_rows(x: Tensor, slots: SlotOrder) -> Tensor:
    """[S,W] → [R,W]: sorted row r is row order[r] // J of x. Spare rows are undefined."""
    count, width = slots.order.shape[0], x.shape[1]
    out = x.new_empty(count, width)
    if count and width and slots.position.numel():
        launcher = _launcher(width, slots.position.shape[1], slots.experts)
        launcher(launcher.row_grid(count, width), x, slots.order, slots.offsets, out)
    return out


@functools.cache
def _launcher(width: int, per_row: int, experts: int) -> Launcher:
    return Launcher(_gather_rows, W=width, J=per_row, E=experts, **row_block(width))


@triton.jit(do_not_specialize_on_alignment=["order", "offsets"])
def _gather_rows(
    x: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    W: tl.constexpr,
    J: tl.constexpr,
    E: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    j = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    live = i < tl.load(offsets + E)
    source = (tl.load(order + i, live, 0) // J).to(tl.int64)
    inside = live & (j < W)
    tl.store(out + i * W + j, tl.load(x + source * W + j, inside), inside)
