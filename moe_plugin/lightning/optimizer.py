"""Megatron's optimizer in the shape that Lightning expects."""

import math
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.optimizer import MegatronOptimizer


class OptimizerAdapter(torch.optim.Optimizer):
    """Megatron's optimizer unscales, clips and steps. This keeps its verdict."""

    def __init__(self, inner: MegatronOptimizer) -> None:
        super().__init__([{"params": []}], {})
        self.inner, self.param_groups = inner, inner.param_groups
        self.updates = 0  # steps that were not skipped
        self.skipped = False
        self.grad_norm = math.nan  # before clipping

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        updated, norm, _ = self.inner.step()
        self.skipped, self.grad_norm = not updated, math.nan if norm is None else float(norm)
        self.updates += bool(updated)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this after `training_step`, which here has already run backward. The strategy clears them."""
