"""A dense MLP that saves only its input and its pre-activations for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import library
from .activation import Activation
from .backend import Backend
from .gradient_chain import GradientChain, add_product
from .second_derivative import differentiable_gradients
from .tracing import constant, without_autocast


def shared_expert(
    x: Tensor, w1: Tensor, w2: Tensor, *, activation: str, backend: Backend, chain: GradientChain | None = None
) -> Tensor:
    """activation(x @ w1.T) @ w2.T, for `x` [T,H], `w1` [2I,H] or without a gate [I,H], and `w2` [H,I], in one dtype."""
    halves = halves_of(activation)
    if x.dim() != 2 or w2.dim() != 2 or w1.shape != (halves * w2.shape[1], x.shape[1]):
        shapes = f"{tuple(x.shape)}, {tuple(w1.shape)} and {tuple(w2.shape)}"
        raise ValueError(f"x, w1 and w2 have shapes {shapes}; give [T,H], [{'2' * (halves - 1)}I,H] and [H,I]")
    return GradientChain.apply(chain, _SharedExpert, x, w1, w2, activation, backend)


@constant
def halves_of(activation: str) -> int:
    return Activation.parse(activation).halves


class _SharedExpert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, chained: bool, w1: Tensor, w2: Tensor, activation: str, backend: Backend) -> Any:
        pre = F.linear(x, w1)
        ctx.save_for_backward(pre, x, w1, w2)
        ctx.activation, ctx.backend = activation, backend
        ctx.set_materialize_grads(False)
        y = F.linear(library.activate(pre, activation, backend), w2)
        return (y, x) if chained else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *later: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_x = later[0] if later else None
        if grad is None:
            return grad_x, None, None, None, None, None
        pre, x, w1, w2 = ctx.saved_tensors
        if torch.is_grad_enabled():
            kind = Activation.parse(ctx.activation)
            own, *others = differentiable_gradients(lambda x, w1, w2: kind(x @ w1.T) @ w2.T, (x, w1, w2), grad)
            return own if grad_x is None or own is None else grad_x + own, None, *others, None, None
        need_x, _, need_w1, need_w2 = ctx.needs_input_grad[:4]
        with without_autocast(x):
            grad_pre, hidden = library.activate_backward(grad @ w2, pre, ctx.activation, ctx.backend)
            grad_w2 = grad.T @ hidden if need_w2 else None
            del hidden
            grad_x = add_product(grad_x, grad_pre, w1, x.dtype) if need_x else None
            return grad_x, None, grad_pre.T @ x if need_w1 else None, grad_w2, None, None
