"""Megatron's optimizer in the shape that Lightning expects."""

import math
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from moe_plugin.errors import ConfigError
from moe_plugin.lightning.module import GPTModule
from moe_plugin.megatron.checkpoint.optimizer_state import parts_of
from moe_plugin.notices import warn_once

_MOST_SKIPS = 10  # Fewer in a row may be a few bad batches.


class OptimizerAdapter(torch.optim.Optimizer):
    """Megatron's optimizer unscales, clips and steps. This keeps its verdict."""

    def __init__(self, inner: MegatronOptimizer) -> None:
        super().__init__([{"params": []}], {})
        self.inner, self.param_groups = inner, inner.param_groups
        self.updates = 0  # steps that were not skipped
        self.withheld = False  # Set by the closure to leave the weights as they are.
        self.skipped = False
        self.skipped_in_a_row = 0
        self.grad_norm = math.nan  # before clipping

    @property
    def grad_scaler(self) -> Any:
        """The dense and the expert optimizer's scalers always agree."""
        return getattr(parts_of(self.inner)[0], "grad_scaler", None)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        updated, norm, _ = (False, None, None) if self.withheld else self.inner.step()
        self.skipped, self.grad_norm = not updated, math.nan if norm is None else float(norm)
        self.updates += bool(updated)
        self.skipped_in_a_row = 0 if updated else self.skipped_in_a_row + 1
        return loss

    def require_progress(self, step: int, last: bool) -> None:
        """Stops an fp16 run that only overflows. Skipped steps are routine while the loss scale can still fall."""
        if not self.skipped or self.withheld or (scaler := self.grad_scaler) is None:
            return
        scale = float(scaler.scale)
        can_fall = scale > float(getattr(scaler, "min_scale", scale))
        if can_fall and not (last and self.updates == 0):
            return
        problem = (
            f"Step {step} overflowed fp16 and was skipped, which makes {self.skipped_in_a_row} in a row, and the loss "
            f"scale is {scale:g}. "
        ) + (
            "The run has ended without one update; lower initial_loss_scale or the losses' coefficients, or use bf16."
            if can_fall
            else "It cannot fall further; lower the losses' coefficients, the rate or a fixed loss_scale, or use bf16."
        )
        if self.skipped_in_a_row >= _MOST_SKIPS:
            raise FloatingPointError(problem)
        if last and self.updates == 0:
            warn_once(problem)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this after `training_step`, which here has already run backward. The strategy clears them."""


def rate_schedule(optimizer: OptimizerAdapter, module: GPTModule) -> OptimizerParamScheduler:
    options, steps = module.optimizer_config, module.decay_steps or module.trainer.max_steps
    if steps < 1 and module.decay_style != "constant":
        raise ConfigError("The learning rate has no end to decay towards; set decay_steps or the Trainer's max_steps.")
    end, wsd = max(steps, module.warmup_steps + 1), module.wsd_decay_steps
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=options.lr,
        min_lr=options.min_lr or 0.0,
        lr_warmup_steps=module.warmup_steps,
        lr_decay_steps=end,
        lr_decay_style=module.decay_style if wsd is None else "WSD",
        wsd_decay_steps=wsd and min(wsd, end - module.warmup_steps),  # The decay begins no sooner than the peak.
        lr_wsd_decay_style="linear",
        start_wd=options.weight_decay,
        end_wd=options.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )
