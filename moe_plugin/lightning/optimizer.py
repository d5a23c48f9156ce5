"""Megatron's optimizer in the shape that Lightning expects."""

import math
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from moe_plugin.errors import ConfigError
from moe_plugin.lightning.module import GPTModule


class OptimizerAdapter(torch.optim.Optimizer):
    """Megatron's optimizer unscales, clips and steps. This keeps its verdict."""

    def __init__(self, inner: MegatronOptimizer) -> None:
        super().__init__([{"params": []}], {})
        self.inner, self.param_groups = inner, inner.param_groups
        self.updates = 0  # steps that were not skipped
        self.withheld = False  # Set by the closure to leave the weights as they are.
        self.skipped = False
        self.grad_norm = math.nan  # before clipping

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        updated, norm, _ = (False, None, None) if self.withheld else self.inner.step()
        self.skipped, self.grad_norm = not updated, math.nan if norm is None else float(norm)
        self.updates += bool(updated)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this after `training_step`, which here has already run backward. The strategy clears them."""


def rate_schedule(optimizer: OptimizerAdapter, module: GPTModule) -> OptimizerParamScheduler:
    options, steps = module.optimizer_config, module.decay_steps or module.trainer.max_steps
    if steps < 1 and module.decay_style != "constant":
        raise ConfigError("The learning rate has no end to decay towards; set decay_steps or the Trainer's max_steps.")
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=options.lr,
        min_lr=options.min_lr or 0.0,
        lr_warmup_steps=module.warmup_steps,
        lr_decay_steps=max(steps, module.warmup_steps + 1),
        lr_decay_style=module.decay_style,
        start_wd=options.weight_decay,
        end_wd=options.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )
