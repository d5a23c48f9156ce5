"""The layer's matrix products alone, on balanced rows that are already sorted."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from moe_plugin_recipes.bench.problem import Problem


def floor(problem: Problem, main_grad: bool) -> tuple[Callable[[], object], int]:
    """One pass over the products, and the number of routes that it covers."""
    shape, tokens = problem.shape, len(problem.x)
    rows = max(1, tokens * shape.top_k // shape.num_experts)
    if rows >= 1024:
        rows -= rows % 8  # Under 1% less work, where an odd size might cost cuBLAS its best kernel.
    products: list[Callable[[], object]] = []
    for name, weight in problem.weights.items():
        if name == "router":
            continue
        weight, count = (weight, rows) if weight.dim() == 3 else (weight[None], tokens)
        # Random values, because a GPU draws less power on zeros and then runs faster.
        grad_y, x = (weight.new_empty(len(weight), count, width).normal_() for width in weight.shape[1:])
        products += [functools.partial(torch.bmm, x, weight.mT), functools.partial(torch.bmm, grad_y, weight)]
        if main_grad:
            products.append(functools.partial(_accumulate, torch.zeros_like(weight, dtype=torch.float32), grad_y.mT, x))
        else:
            products.append(functools.partial(torch.bmm, grad_y.mT, x))

    def step() -> None:
        for product in products:
            product()

    return step, rows * shape.num_experts


def _accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.baddbmm_(a, b)
    elif a.is_cuda:
        torch.baddbmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.add_(torch.bmm(a, b))  # A CPU has no product with a wider output.
