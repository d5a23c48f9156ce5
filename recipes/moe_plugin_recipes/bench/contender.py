"""One interface to every layer under test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Outputs = tuple[Tensor, Tensor | None]  # [T,H], and the weighted balance loss unless the layer attaches its own


class Missing(Exception):
    """This installation lacks the contender. The message says what it needs."""


@dataclass(frozen=True)
class Contender:
    variant: str  # how it was run, for the report
    forward: Callable[[Tensor], Outputs]
    parameters: dict[str, list[Tensor]]  # by the problem's names: one tensor, or one for each expert
    module: Any = None

    def add_main_grads(self) -> None:
        """As under Megatron's DDP: a gradient that no kernel has added to `main_grad` is added after it is made."""
        for parts in self.parameters.values():
            # DDP lays the experts' buffers side by side in reverse order, which lets one product address them all.
            buffers = parts[0].new_zeros(len(parts), *parts[0].shape, dtype=torch.float32)
            for parameter, buffer in zip(reversed(parts), buffers, strict=True):
                vars(parameter).update(main_grad=buffer, grad_added_to_main_grad=False)
                parameter.register_post_accumulate_grad_hook(_add_to_main_grad)

    def clear(self, x: Tensor) -> None:
        for leaf in (x, *self._leaves()):
            leaf.grad = None

    def step(self, x: Tensor, upstream: Tensor) -> Tensor:
        self.clear(x)
        outputs = self.forward(x)
        backward(outputs, upstream)
        return outputs[0].detach()

    def _leaves(self) -> list[Tensor]:
        return [parameter for parts in self.parameters.values() for parameter in parts]


def backward(outputs: Outputs, upstream: Tensor) -> None:
    y, loss = outputs
    if loss is None:
        y.backward(upstream)
    else:
        torch.autograd.backward([y, loss], [upstream, torch.ones_like(loss)])


def _add_to_main_grad(parameter: Any) -> None:
    if parameter.grad is not None and not parameter.grad_added_to_main_grad:
        parameter.main_grad.add_(parameter.grad)
    parameter.grad = None
