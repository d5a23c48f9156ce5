"""Makes a second derivative through a hand-written backward an error, where it would otherwise be silently wrong."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def refuse_second_derivative(
    gradients: Sequence[Tensor | None], depends_on: Iterable[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """The `gradients` that a backward computed without autograd. Differentiating them raises an error.

    `depends_on` are the backward's incoming gradients and the forward's saved inputs. PyTorch's `once_differentiable`
    does not connect its error to those, so `autograd.grad(..., inputs)`, `vhp` and `jvp` never reach it.
    """
    if not torch.is_grad_enabled():  # In a backward, it is enabled only under create_graph=True.
        return tuple(gradients)
    sources = [tensor for tensor in depends_on if tensor is not None and tensor.requires_grad]
    return tuple(None if gradient is None else _Refuse.apply(gradient, *sources) for gradient in gradients)


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(
            "The MoE layer has no second derivative, which vhp, jvp and gradient penalties need; use finite "
            "differences, or build the layer from moe_plugin.route and plain PyTorch experts."
        )


def differentiable_gradients(
    plain: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """The alternative to refusing: repeat the forward as `plain(*inputs)`, and let autograd differentiate that."""
    # One input may derive from another, as route weights do from x. Aliases keep each gradient a partial one.
    aliases = [None if value is None else value.view_as(value) for value in inputs]
    wanted = [alias for alias in aliases if alias is not None and alias.requires_grad]
    with torch.autocast(grad.device.type, enabled=False):
        grads = iter(torch.autograd.grad(plain(*aliases), wanted, grad, create_graph=True) if wanted else ())
    return [next(grads) if alias is not None and alias.requires_grad else None for alias in aliases]
