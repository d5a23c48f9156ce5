"""The activation and the down projection of a dense MLP, which save only the pre-activations for backward."""

from typing import Any

import torch
from torch import Tensor

from . import library
from .activation import Activation
from .backend import Backend
from .second_derivative import differentiable_gradients
from .tracing import constant


def shared_down(pre: Tensor, w2: Tensor, *, activation: str, backend: Backend) -> Tensor:
    """`pre` [T,2I] gates then ups, or [T,I], and `w2` [H,I] in the same dtype → activation(pre) @ w2.T, [T,H]."""
    halves = halves_of(activation)
    if pre.dim() != 2 or w2.dim() != 2 or pre.shape[1] != halves * w2.shape[1]:
        wanted = "[T,2I]" if halves == 2 else "[T,I]"
        raise ValueError(f"pre and w2 have shapes {tuple(pre.shape)} and {tuple(w2.shape)}; give {wanted} and [H,I]")
    return _SharedDown.apply(pre, w2, activation, backend)


def swiglu_down(pre: Tensor, w2: Tensor, *, backend: Backend) -> Tensor:
    return shared_down(pre, w2, activation="swiglu", backend=backend)


@constant
def halves_of(activation: str) -> int:
    return Activation.parse(activation).halves


class _SharedDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pre: Tensor, w2: Tensor, activation: str, backend: Backend) -> Tensor:
        ctx.save_for_backward(pre, w2)
        ctx.activation, ctx.backend = activation, backend
        return library.activate(pre, activation, backend) @ w2.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pre, w2 = ctx.saved_tensors
        if torch.is_grad_enabled():
            kind = Activation.parse(ctx.activation)
            return *differentiable_gradients(lambda pre, w2: kind(pre) @ w2.T, (pre, w2), grad), None, None
        grad_pre, hidden = library.activate_backward(grad @ w2, pre, ctx.activation, ctx.backend)
        return grad_pre, grad.T @ hidden if ctx.needs_input_grad[1] else None, None, None
