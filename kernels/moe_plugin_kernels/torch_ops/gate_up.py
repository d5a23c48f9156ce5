import torch
import torch.nn.functional as F
from torch import Tensor

from ..slots import SlotOrder
from .grouped import grouped_matmul


def gate_up(x: Tensor, weights: Tensor, w1: Tensor, slots: SlotOrder, *, keep: bool) -> tuple[Tensor | None, Tensor]:
    """The pre-activations [R,2I], if `keep`, and weight · silu(gate) · up [R,I]. Spare rows are undefined."""
    offsets = slots.offsets.tolist()
    order = slots.order[: offsets[-1]]
    pre = x.new_empty(slots.order.shape[0], w1.shape[1])
    hidden = x.new_empty(slots.order.shape[0], w1.shape[1] // 2)

    rows = x.index_select(0, order // weights.shape[1])
    gate, up = grouped_matmul(rows, w1.mT, offsets, pre).to(weights.dtype).chunk(2, dim=1)
    torch.mul(F.silu(gate).mul_(up), weights.flatten().index_select(0, order)[:, None], out=hidden[: offsets[-1]])
    return pre if keep else None, hidden
