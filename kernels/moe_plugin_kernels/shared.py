"""The second half of a dense SwiGLU MLP, which holds the pre-activations for backward and nothing more."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import library
from .backend import Backend


def swiglu_down(pre: Tensor, w2: Tensor, *, backend: Backend) -> Tensor:
    """`pre` [T,2I] gates, then ups, and `w2` [H,I] in the same dtype → (silu(gate) · up) @ w2.T, [T,H]."""
    if pre.dim() != 2 or w2.dim() != 2 or pre.shape[1] != 2 * w2.shape[1]:
        raise ValueError(f"pre and w2 have shapes {tuple(pre.shape)} and {tuple(w2.shape)}; give [T,2I] and [H,I]")
    return _SwiGLUDown.apply(pre, w2, backend)


class _SwiGLUDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pre: Tensor, w2: Tensor, backend: Backend) -> Tensor:
        ctx.save_for_backward(pre, w2)
        ctx.backend = backend
        return library.activate(pre, backend) @ w2.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        pre, w2 = ctx.saved_tensors
        grad_pre, hidden = library.activate_backward(grad @ w2, pre, ctx.backend)
        return grad_pre, grad.T @ hidden if ctx.needs_input_grad[1] else None, None
