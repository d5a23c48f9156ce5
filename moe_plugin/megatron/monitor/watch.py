"""Routing diagnostics inside Megatron's own training loop, with no edit to that loop."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.utils import get_model_config
from torch import Tensor, nn

from moe_plugin.diagnostics.files import Finding
from moe_plugin.diagnostics.interval import Interval
from moe_plugin.megatron.compat.graphs import hook_overlapped_losses, hook_overlapped_start
from moe_plugin.megatron.compat.versions import may_rerun, trainer_iteration, trainer_writers
from moe_plugin.megatron.monitor.monitor import MegatronMonitor
from moe_plugin.megatron.training.counted import require_counted
from moe_plugin.megatron.training.loop import Listener, end_of_step, end_outside_whole_steps


class RoutingWatch:
    """Monitors a stock or converted model under Megatron's schedule. Every rank builds one.

    >>> watch = RoutingWatch("run/routing")
    >>> watch.attach(model)  # in the model provider, for each chunk

    Args:
        writer, wandb: a TensorBoard writer and a W&B run, on the rank that logs; by default Megatron's trainer's.
        on_alarm: called on every rank with an interval's findings, after the last backward and before the optimizer.
        step: the steps already taken, when resuming outside Megatron's trainer.
        **options: the fields of `Monitoring`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        writer: Any = None,
        wandb: Any = None,
        on_alarm: Callable[[list[Finding]], None] | None = None,
        step: int = 0,
        **options: Any,
    ) -> None:
        self.writer, self.wandb, self.on_alarm, self.step = writer, wandb, on_alarm, step
        self._monitor = MegatronMonitor(folder, **options)
        self._hooks: list[Any] = []
        self._may_rerun = False
        self._listener = Listener(self._end_step, self._monitor.restart_step)

    def attach(self, model: nn.Module | Sequence[nn.Module]) -> None:
        """`model` is a chunk or a list of chunks, wrapped or not. Stages without MoE layers attach theirs too."""
        self._monitor.attach(model)
        for chunk in [model] if isinstance(model, nn.Module) else model:
            config = get_model_config(chunk)
            end_outside_whole_steps(config)
            self._may_rerun |= may_rerun(config)
            if config.overlap_moe_expert_parallel_comm:
                self._hooks.append(hook_overlapped_start(chunk, self._join_step))
                self._hooks.append(hook_overlapped_losses(chunk, None, self._after_forward))
            else:
                self._hooks.append(chunk.register_forward_hook(self._after_forward, with_kwargs=True))

    def close(self) -> None:
        """Record the steps since the last interval, and leave the model as it was."""
        self._publish(self._monitor.close())
        while self._hooks:
            self._hooks.pop().remove()

    def _join_step(self, chunk: nn.Module, *_: Any) -> None:
        if chunk.training and torch.is_grad_enabled():
            end_of_step(get_model_config(chunk)).add_listener(self._listener)

    def _after_forward(self, chunk: nn.Module, _: Any, keywords: dict[str, Any], output: Any) -> None:
        if not (chunk.training and torch.is_grad_enabled()):
            return
        self._join_step(chunk)
        labels = keywords.get("labels")
        if isinstance(output, Tensor) and output.requires_grad and labels is not None and output.shape == labels.shape:
            losses = output.detach()
            output.register_hook(lambda gradient: self._count_loss(losses, gradient))

    def _count_loss(self, losses: Tensor, gradient: Tensor) -> None:
        """The loop applies its loss mask out of sight, but only the tokens in it get a gradient."""
        counted = gradient != 0
        tokens = counted.sum()
        self._monitor.add_loss(losses.where(counted, 0).sum(dtype=torch.float64) / tokens.clamp(min=1), tokens)

    def _end_step(self, microbatches: int | None) -> None:
        if not self._hooks:  # It has been closed.
            return
        if microbatches is not None:
            require_counted(self._monitor.watching.balancers, microbatches)
        taken = trainer_iteration()
        self.step = (self.step if taken is None else taken) + 1
        interval = self._monitor.end_step(self.step)
        if self._may_rerun:
            self._monitor.mark()
        self._publish(interval)

    def _publish(self, interval: Interval | None) -> None:
        if interval is None:
            return
        writer, wandb = (self.writer, self.wandb) if self.writer or self.wandb else trainer_writers()
        if writer or wandb:
            scalars = interval.scalars(self._monitor.options.log_layers)
            for name, value in scalars.items() if writer else ():
                writer.add_scalar(name, value, self.step)
            if wandb:
                wandb.log(scalars, self.step)
        if interval.findings and self.on_alarm:
            self.on_alarm(interval.findings)
