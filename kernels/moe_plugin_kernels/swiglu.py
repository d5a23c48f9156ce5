"""SwiGLU experts as one autograd function over either backend's operations."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import library
from .backend import Backend
from .operands import check_operands
from .slots import SlotOrder
from .tracing import Handle


def swiglu_experts(
    x: Tensor,
    weights: Tensor,
    w1: Tensor,
    w2: Tensor,
    slots: SlotOrder,
    *,
    backend: Backend,
    main_grad: bool = False,
    owner: Handle | None = None,
) -> Tensor:
    """out[s] = Σ_j weights[s,j] · expert(x[s]) over the used slots of row s; zeros for a row with none.

    Args:
        x: [S,H]. Rows that no used slot refers to may hold anything, as may their upstream gradient.
        weights: [S,J] fp32, or fp64 when x is. An unused slot's weight may hold anything, and its gradient is zero.
        w1: [E,2I,H] gate rows, then up rows, in the dtype of x.
        w2: [E,H,I] in the dtype of x.
        main_grad: add the weight gradients to `w1.main_grad` and `w2.main_grad`, as Megatron's DDP expects.
            Pass the parameters themselves, not views of them.
        owner: the handle of an object with these `w1` and `w2`, which `main_grad` needs under `torch.compile`.
    """
    check_operands(x, weights, w1, w2, slots, swiglu=True)
    # Inside an autograd function, grad mode is always off and needs_input_grad ignores it.
    keep = torch.is_grad_enabled() and any(t.requires_grad for t in (x, weights, w1, w2))
    anchor = None
    if main_grad and torch.compiler.is_compiling() and (w1.requires_grad or w2.requires_grad):
        if owner is None:
            raise ValueError("main_grad=True needs `owner` under torch.compile")
        anchor = owner.anchor
    return _SwiGLUExperts.apply(x, weights, w1, w2, anchor, slots, backend, main_grad and anchor is None, keep)


class _SwiGLUExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        w1: Tensor,
        w2: Tensor,
        anchor: Tensor | None,
        slots: SlotOrder,
        backend: Backend,
        main_grad: bool,
        keep: bool,
    ) -> Tensor:
        pre, hidden = library.gate_up(x, weights, w1, slots.tensors, keep, backend)
        ctx.save_for_backward(x, weights, w1, w2, pre, anchor, *slots.tensors)
        ctx.backend = backend
        # Saved-tensor hooks, and so checkpointing, hand back tensors that lack the parameters' attributes.
        ctx.parameters = {"w1": w1, "w2": w2} if main_grad else None
        return library.project(hidden, w2, slots.tensors, True, backend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, w1, w2, pre, key, *slots = ctx.saved_tensors
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, `pre` then goes as soon as it is used.
        need_x, need_weights, need_w1, need_w2 = ctx.needs_input_grad[:4]
        backend, grad_x, grad_w1, grad_w2 = ctx.backend, None, None, None

        # A weight gradient reduces over rows, where a gather would halve the depth of its load pipeline. So both
        # read sorted copies, and the order below keeps only one [R,H] tensor alive at a time.
        grad_rows = library.gather_rows(grad, slots, backend)
        grad_pre, hidden, grad_weights = library.down_backward(grad_rows, pre, weights, w2, slots, backend)
        del pre
        if need_w2:
            grad_w2, key = _weight_grad(ctx, key, "w2", grad_rows, hidden, slots)
        del grad_rows, hidden
        if need_w1:
            grad_w1, key = _weight_grad(ctx, key, "w1", grad_pre, library.gather_rows(x, slots, backend), slots)
        if need_x:
            grad_x = library.project(grad_pre, w1, slots, False, backend)
        return grad_x, grad_weights if need_weights else None, grad_w1, grad_w2, key, None, None, None, None


def _weight_grad(
    ctx: Any, key: Tensor | None, name: str, grad: Tensor, rows: Tensor, slots: list[Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """What autograd gets for the weight, and for the anchor."""
    if key is not None:
        return None, library.add_to_main_grad(key, name, grad, rows, slots, ctx.backend)
    if ctx.parameters is not None:
        return library.accumulate(ctx.parameters[name], grad, rows, slots, ctx.backend), None
    return library.weight_grad(grad, rows, slots, ctx.backend), None
