"""Balancing inside Megatron's own schedule, with no edit to the loop that calls it."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor, nn

from moe_plugin.balancing.balancer import Balancer
from moe_plugin.balancing.finite import FiniteWatch
from moe_plugin.balancing.step import LayerReport, Step, note_equal_scopes
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.compat.versions import trainer_iteration
from moe_plugin.megatron.training.loss_log import track
from moe_plugin.notices import warn_once
from moe_plugin.routing.router import routers_in


class Loop:
    """One layer's tie to the loop that runs it. The layer runs `repeats` times in a microbatch, and counts once."""

    def __init__(self, config: TransformerConfig, repeats: int) -> None:
        self.config, self.repeats = config, repeats
        self.scheduled = False

    def scale(self, step_scale: Tensor | float | None) -> Tensor | float:
        """The factor on this microbatch's loss. Megatron's schedule publishes it, loss scale included."""
        published = MoEAuxLossAutoScaler.main_loss_backward_scale
        # What is published outlives the schedule, so it does not speak for a hand-written loop with a `Step`.
        if published is not None and (self.scheduled or step_scale is None):
            return published / self.repeats
        if step_scale is not None:
            # Megatron's DDP averages over context ranks as well, unless the loop divides by tokens.
            averaged_over = 1 if self.config.calculate_per_token_loss else self.config.context_parallel_size
            return step_scale * averaged_over / self.repeats
        warn_once(
            "Neither Megatron's schedule nor a moe_plugin.Step drives this model: balance losses ignore gradient "
            "accumulation, and no bias moves. Call Step.begin and Step.end around each step."
        )
        return 1 / self.repeats

    def join(self, balancer: Balancer) -> None:
        """Have the schedule end the step, unless a `Step` of the caller's does.

        This runs in every training forward, since trainers assign `finalize_model_grads_func` after building the model.
        """
        if torch._C._current_graph_task_id() != -1:
            return  # A recompute, which on a GPU runs in a thread of autograd's.
        config = _schedule_config()
        self.scheduled, config = config is not None, config or self.config
        if balancer.step_scale is not None:
            return
        if config.fp16 and balancer.control.moves:
            raise ConfigError(
                "bias.rate cannot be used with fp16 in a loop that does not report skipped steps; train in bf16, use "
                "MegatronStrategy, or call Step.begin and Step.end(skipped=...) around each step."
            )
        _end_of_step(config)
        if (iteration := trainer_iteration()) is not None:
            balancer.number = iteration
        elif any(isinstance(value, tuple) for value in (*balancer.coefficients.values(), balancer.control.rate)):
            warn_once("Schedules count this process's steps from 0; when resuming, call Step.begin(number=...).")


def call_after_step(config: TransformerConfig, listener: Callable[[], None]) -> None:
    """From inside a forward: have the schedule call `listener` once it has ended the step."""
    listeners = _end_of_step(_schedule_config() or config).listeners
    if listener not in listeners:
        listeners.append(listener)


def _end_of_step(config: TransformerConfig) -> "_EndOfStep":
    if not isinstance(config.finalize_model_grads_func, _EndOfStep):
        config.finalize_model_grads_func = _EndOfStep(config)
    return config.finalize_model_grads_func


def _schedule_config() -> TransformerConfig | None:
    """The config of the Megatron schedule that is running this forward, if one is.

    Only the call stack leads to it: hybrid, heterogeneous and some MTP layers are built from copies of the model's.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        in_schedule = frame.f_globals.get("__name__", "").startswith("megatron.core.pipeline_parallel.")
        if in_schedule and isinstance(config := frame.f_locals.get("config"), TransformerConfig):
            return config
        frame = frame.f_back
    return None


class _EndOfStep:
    """The end of our step, then Megatron's `finalize_model_grads_func`. `reports` holds the last step's."""

    def __init__(self, config: TransformerConfig) -> None:
        self.config, self.finalize = config, config.finalize_model_grads_func
        self.reports: dict[str, LayerReport] = {}
        self.listeners: list[Callable[[], None]] = []

    def __call__(self, model: list[nn.Module], *args: Any, **kwargs: Any) -> None:
        self._end(model)  # First, since Megatron's own check of the gradients cannot name a layer.
        if self.finalize is not None:
            self.finalize(model, *args, **kwargs)
        for listener in self.listeners:
            listener()

    def _end(self, model: list[nn.Module]) -> None:
        routers: dict[str, Any] = routers_in(model)
        if any(router.balancer.step_scale is not None for router in routers.values()):
            return
        microbatches = {name: router.balancer.microbatches // router.loop.repeats for name, router in routers.items()}
        if not any(microbatches.values()):
            return  # A wrapper of the caller's lies between two of these, and the outer one has ended the step.
        self.reports = Step(model).end()
        # This loop offers no later moment before its optimizer and its checkpoint, and waits for the device anyway.
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            watch = FiniteWatch()
            watch.note(next(iter(routers.values())).balancer.number, self.reports)
            watch.check()
        for name, router in routers.items():
            track(self.config, router, self.reports[name], microbatches[name])
            note_equal_scopes(router.balancer, microbatches[name])
