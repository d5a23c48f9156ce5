import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder
from .launch import launch, row_blocks


def gather_rows(x: Tensor, slots: SlotOrder) -> Tensor:
    """[S,W] → [R,W]: sorted row r is row order[r] // J of x. Spare rows are undefined."""
    out = x.new_empty(slots.order.shape[0], x.shape[1])
    if out.numel() and slots.position.numel():
        grid, block = row_blocks(*out.shape)
        sizes = {"W": x.shape[1], "J": slots.position.shape[1], "E": slots.experts}
        launch(_gather_rows, grid, x, slots.order, slots.offsets, out, **sizes, **block)
    return out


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
