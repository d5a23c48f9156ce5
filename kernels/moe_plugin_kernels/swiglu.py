"""SwiGLU experts as one autograd function over either backend's operations."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backend import Backend, operations
from .main_grad import main_grad_of, mark_accumulated
from .operands import check_operands
from .slots import SlotOrder


def swiglu_experts(
    x: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, slots: SlotOrder, *, backend: Backend, main_grad: bool = False
) -> Tensor:
    """out[s] = Σ_j weights[s,j] · expert(x[s]) over the used slots of row s; zeros for a row with none.

    Args:
        x: [S,H]. Rows that no used slot refers to may hold anything, as may their upstream gradient.
        weights: [S,J] fp32, or fp64 when x is. An unused slot's weight may hold anything, and its gradient is zero.
        w1: [E,2I,H] gate rows, then up rows, in the dtype of x.
        w2: [E,H,I] in the dtype of x.
        main_grad: add the weight gradients to `w1.main_grad` and `w2.main_grad`, as Megatron's DDP expects.
            Pass the parameters themselves, not views of them.
    """
    check_operands(x, weights, w1, w2, slots, swiglu=True)
    # Inside an autograd function, grad mode is always off and needs_input_grad ignores it.
    keep = torch.is_grad_enabled() and any(t.requires_grad for t in (x, weights, w1, w2))
    return _SwiGLUExperts.apply(x, weights, w1, w2, slots, operations(backend), main_grad, keep)


class _SwiGLUExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        w1: Tensor,
        w2: Tensor,
        slots: SlotOrder,
        ops: ModuleType,
        main_grad: bool,
        keep: bool,
    ) -> Tensor:
        pre, hidden = ops.gate_up(x.contiguous(), weights.contiguous(), w1.contiguous(), slots, keep=keep)
        ctx.save_for_backward(x, weights, w1, w2, pre, slots.order, slots.position, slots.offsets)
        ctx.ops = ops
        # Saved-tensor hooks, and so checkpointing, hand back tensors that lack the parameters' attributes.
        ctx.owners = (w1, w2) if main_grad else (None, None)
        return ops.project(hidden, w2.contiguous(), slots, transpose=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, w1, w2, pre, *routing = ctx.saved_tensors
        ops, slots = ctx.ops, SlotOrder(*routing)
        need_x, need_weights, need_w1, need_w2 = ctx.needs_input_grad[:4]
        grad_x = grad_w1 = grad_w2 = None

        # A weight gradient reduces over rows, where a gather would halve the depth of its load pipeline. So both
        # read sorted copies, and the order below keeps only one [R,H] tensor alive at a time.
        grad_rows = ops.gather_rows(grad.contiguous(), slots)
        grad_pre, hidden, grad_weights = ops.down_backward(grad_rows, pre, weights.contiguous(), w2.contiguous(), slots)
        if need_w2:
            grad_w2 = _weight_grad(ops, grad_rows, hidden, slots, ctx.owners[1])
        del grad_rows, hidden
        if need_w1:
            grad_w1 = _weight_grad(ops, grad_pre, ops.gather_rows(x.contiguous(), slots), slots, ctx.owners[0])
        if need_x:
            grad_x = ops.project(grad_pre, w1.contiguous(), slots, transpose=False)
        return grad_x, grad_weights if need_weights else None, grad_w1, grad_w2, None, None, None, None


def _weight_grad(ops: ModuleType, grad: Tensor, rows: Tensor, slots: SlotOrder, owner: Tensor | None) -> Tensor:
    if owner is not None:
        ops.weight_grad(grad, rows, slots, main_grad_of(owner), accumulate=True)
        return mark_accumulated(owner)
    out = grad.new_empty(slots.offsets.shape[0] - 1, grad.shape[1], rows.shape[1])
    ops.weight_grad(grad, rows, slots, out, accumulate=False)
    return out
