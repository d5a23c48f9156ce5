"""Sums the gradients of a layer's input inside the products that compute them."""

from typing import Any

import torch
from torch import Tensor


class GradientChain:
    """Puts the readers of `x` in a row, where autograd would add their gradients in passes of its own.

    Each dense reader returns an alias of `x` for the next one, and the routed experts read the last. So in backward
    their gradient comes first, and each dense product adds to it in place. That gradient must therefore be new memory:
    only our own experts and dispatchers may be given `end()`.
    """

    def __init__(self, x: Tensor) -> None:
        self._x: Tensor | None = x
        self._last = x

    def end(self) -> Tensor:
        """The alias for the last reader. A dense reader that comes later, such as a recompute, stands alone."""
        last, self._x = self._last, None
        del self._last  # A checkpoint may hold the chain, and the graph holds that checkpoint.
        return last

    @staticmethod
    def apply(chain: "GradientChain | None", function: Any, x: Tensor, *arguments: Any) -> Tensor:
        """The result of an autograd `function(x, chained, *arguments)`, which if `chained` also returns `x`."""
        # A hook may have replaced `x`. An alias made under no_grad would lose the later readers' gradients, and
        # autograd refuses one from a compiled graph.
        if chain is None or torch.compiler.is_compiling() or x is not chain._x or not torch.is_grad_enabled():
            return function.apply(x, False, *arguments)
        result, chain._last = function.apply(chain._last, True, *arguments)
        return result


def add_product(total: Tensor | None, grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`total + grad @ weight` in `dtype`, in the memory of `total`, which is what the later readers gave."""
    if total is None:
        return (grad @ weight).to(dtype)
    if torch.is_grad_enabled():  # create_graph=True
        return total + (grad @ weight).to(dtype)
    return total.addmm_(grad, weight) if grad.dtype == dtype else total.add_(grad @ weight)
