"""Experts with any function as their activation, in plain torch under ordinary autograd, to any order."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .matrices import Matrices, Weights, pieces_of
from .operands import check_operands
from .rows import gather_rows, sum_rows
from .slots import SlotOrder


def activated_experts(
    x: Tensor,
    weights: Tensor,
    w1: Weights,
    w2: Weights,
    slots: SlotOrder,
    *,
    activation: Callable[[Tensor], Tensor],
    b1: Tensor | None = None,
) -> Tensor:
    """As `routed_experts`, for an `activation` that maps [rows, height of w1] to [rows, I], gated or not."""
    check_operands(x, weights, pieces_of(w1), pieces_of(w2), slots, halves=None)
    sizes = slots.offsets.diff().tolist()
    # Without spare rows, nothing undefined can reach the activation or its gradient.
    used = SlotOrder(slots.order[: sum(sizes)], slots.position, slots.offsets)
    pre = _grouped_linear(gather_rows(x, used, backend="torch"), w1, sizes)
    hidden = activation(pre if b1 is None else pre + b1.repeat_interleave(slots.offsets.diff(), dim=0))
    hidden = (hidden * weights.flatten().index_select(0, used.order)[:, None]).to(x.dtype)
    return sum_rows(_grouped_linear(hidden, w2, sizes), used, backend="torch")


def _grouped_linear(rows: Tensor, w: Weights, sizes: list[int]) -> Tensor:
    # The backward of unbind stacks the experts' gradients once; indexing would build a full-size one for each.
    pairs = zip(rows.split(sizes), Matrices(pieces_of(w)).unbind(), strict=True)
    return torch.cat([F.linear(group, matrix) for group, matrix in pairs])
