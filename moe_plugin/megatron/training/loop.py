"""Balancing inside Megatron's own schedule, with no edit to the loop that calls it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from moe_plugin.balancing.balancer import Balancer, Phase
from moe_plugin.balancing.finite import FiniteWatch
from moe_plugin.balancing.host import Host
from moe_plugin.balancing.report import LayerReport
from moe_plugin.balancing.step import Model, Step, note_equal_scopes
from moe_plugin.errors import ConfigError
from moe_plugin.groups import TokenGroups
from moe_plugin.megatron.compat.graphs import is_building_graphs, wrap_whole_steps
from moe_plugin.megatron.compat.patches import config_of_running_schedule, microbatches_of_running_schedule
from moe_plugin.megatron.compat.versions import (
    graphs_router,
    mlp_chunks,
    option,
    trainer_args,
    trainer_iteration,
    wraps_whole_steps,
)
from moe_plugin.megatron.training.counted import Expected, require_counted
from moe_plugin.megatron.training.loss_log import track
from moe_plugin.notices import warn_once


class MegatronHost(Host):
    """One layer's tie to the loop that runs it."""

    has_own_loop = True

    def __init__(self, config: TransformerConfig, groups: TokenGroups, is_mtp_layer: bool = False) -> None:
        self.config, self._groups, self.per_token_loss = config, groups, config.calculate_per_token_loss
        if is_mtp_layer and option(config, "mtp_use_repeated_layer"):
            self.calls_per_microbatch = config.mtp_num_layers or 1
        self.attached = False  # Whoever built the model has said that Megatron's schedule runs it.
        self._in_schedule = False
        self._optimizer_steps = 0  # as of this layer's last forward
        self._follows_trainer = False
        self.expected: Expected | None = None
        if graphs_router(config) or config.overlap_moe_expert_parallel_comm:
            repeats = mlp_chunks(config) > 1 or option(config, "mtp_use_repeated_layer")
            self.expected = Expected(fixed_shapes=graphs_router(config), fixed_calls=not repeats)
        end_outside_whole_steps(config)

    @property
    def groups(self) -> TokenGroups:
        return self._groups

    def holds_bias(self, router: nn.Module) -> bool:
        return bool(getattr(router, "frozen_expert_bias", False))

    def is_building_graphs(self) -> bool:
        return is_building_graphs()

    def note_forward(self, router: Any, tokens: int, padded: bool) -> None:
        if self.expected is not None and router.training:
            self.expected.tokens, self.expected.frozen = tokens, not router.weight.requires_grad
            self.expected.padded |= padded

    def loss_scale(self, step_scale: Tensor | None) -> Tensor | float:
        """Megatron's schedule publishes the factor on a microbatch's loss, the loss scale included."""
        if MoEAuxLossAutoScaler.main_loss_backward_scale is None and is_building_graphs():
            # The graph must read it from a tensor, into which the schedule will then copy each step's.
            MoEAuxLossAutoScaler.set_loss_scale(torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu"))
        published = MoEAuxLossAutoScaler.main_loss_backward_scale
        # What is published outlives the schedule, so it does not speak for a hand-written loop with a `Step`.
        if published is not None and (self.attached or self._in_schedule or step_scale is None):
            return published.reshape(()) / self.calls_per_microbatch
        if step_scale is not None:
            # Megatron's DDP averages over context ranks as well, unless the loop divides by tokens.
            averaged_over = 1 if self.per_token_loss else self.config.context_parallel_size
            return step_scale * averaged_over / self.calls_per_microbatch
        warn_once(
            "Neither Megatron's schedule nor a moe_plugin.Step drives this model, so its balance losses ignore "
            "gradient accumulation. Call Step.begin and Step.end around each step."
        )
        return 1 / self.calls_per_microbatch

    def before_training_forward(self, balancer: Balancer) -> None:
        """After a bare `install`, find the schedule and have it end the step, unless a `Step` of the caller's does.

        That is repeated in each forward, since trainers assign `finalize_model_grads_func` after building the model.
        """
        balancer.require_agreement(self.groups.batch)
        if self.attached or (self._follows_trainer and is_building_graphs()):
            return  # The local graphs are built after our step has ended, and before the trainer has counted it.
        config = config_of_running_schedule()
        self._in_schedule = config is not None
        if balancer.phase is not Phase.IDLE:
            return
        self._require_last_step_ended(balancer)
        _require_known_skips(self.config, balancer)
        _wrap_finalize(config or self.config)
        if (iteration := trainer_iteration()) is not None:
            Step({"": balancer}).go_to(iteration)
            self._follows_trainer = True
        elif balancer.options.has_schedule:
            warn_once("Schedules count this process's steps from 0; when resuming, call Step.begin(number=...).")

    def _require_last_step_ended(self, balancer: Balancer) -> None:
        steps, options = _optimizer_steps()[0], balancer.options
        needs_end = options.bias.moves or options.has_schedule or "online_global" in options.loss_terms
        if needs_end and balancer.calls and steps != self._optimizer_steps:
            raise ConfigError(
                "An optimizer stepped, but nothing ended the MoE layers' step, so their bias and schedules would never "
                "move; run the model in Megatron's schedule, or call Step.begin and Step.end around each step."
            )
        self._optimizer_steps = steps


@functools.cache
def _optimizer_steps() -> list[int]:
    """Holds the number of steps that all of this process's optimizers have taken since the first call."""
    steps = [0]

    def count(*_: Any) -> None:
        steps[0] += 1

    register_optimizer_step_post_hook(count)
    return steps


def _require_known_skips(config: TransformerConfig, balancer: Balancer) -> None:
    """Megatron's own trainer moves stock's bias in a skipped step too, and its jobs keep that."""
    if config.fp16 and balancer.options.bias.moves and trainer_args() is None:
        raise ConfigError(
            "cannot be used with fp16 in a loop that does not report skipped steps; train in bf16, use "
            "MegatronStrategy, or call Step.begin and Step.end(skipped=...) around each step.",
            "bias.rate",
        )


def attach_to_schedule(model: Model) -> Step:
    """Say that Megatron's schedule runs `model`. The caller, or `end_of_step`, has to end each step."""
    step = Step(model)
    for balancer in step.balancers.values():
        if isinstance(balancer.host, MegatronHost):
            balancer.host.attached = True
    return step


def end_of_step(config: TransformerConfig, *, attached: bool = False) -> "EndOfStep":
    """Have the schedule end each step. Unless a caller has `attached` it to this `config`, look for the running one."""
    known = config.finalize_model_grads_func
    if not (attached or (isinstance(known, EndOfStep) and known.attached)):
        config = config_of_running_schedule() or config
    end = _wrap_finalize(config)
    end.attached |= attached
    return end


def _wrap_finalize(config: TransformerConfig) -> "EndOfStep":
    if not isinstance(config.finalize_model_grads_func, EndOfStep):
        config.finalize_model_grads_func = EndOfStep(config)
    return config.finalize_model_grads_func


def end_outside_whole_steps(config: TransformerConfig) -> None:
    """If the trainer replays or repeats whole steps, end each one after that, and not in `finalize_model_grads`."""
    if wraps_whole_steps(config):
        wrap_whole_steps(_run_whole_step, _restart_step)


def _run_whole_step(schedule: Callable[..., Any], **keywords: Any) -> Any:
    if keywords["forward_only"] or EndOfStep.postponed:  # One wrapper can lie inside the other.
        return schedule(**keywords)
    EndOfStep.postponed = True
    try:
        result = schedule(**keywords)
    finally:
        EndOfStep.postponed = False
    model = keywords["model"] if isinstance(keywords["model"], list) else [keywords["model"]]
    if (end := vars(model[0]).get(_POSTPONED)) is not None:
        end.microbatches = keywords["num_microbatches"]
        end.end_balancing(model)
        end.tell_listeners()
    return result


def _restart_step(model: list[nn.Module]) -> None:
    Step(model).restart()
    if (end := vars(model[0]).get(_POSTPONED)) is not None:
        for listener in end.listeners:
            listener.restart_step()


_POSTPONED = "moe_plugin_end_of_step"  # The first chunk holds it under this name, since a replay never calls it.


@dataclass(frozen=True, eq=False)
class Listener:
    end_step: Callable[[int | None], None]  # gets the microbatches, once gradients are final and before the optimizer
    restart_step: Callable[[], None]  # called if the step's microbatches are about to run again


class EndOfStep:
    """Ends our step, and then calls Megatron's `finalize_model_grads_func`. `reports` holds the last step's."""

    postponed: ClassVar[bool] = False  # True inside a whole-iteration graph, or an attempt that may be repeated.
    # A wrapper of the caller's can lie between two of these, and only the outer one ends the step.
    _outer: ClassVar["EndOfStep | None"] = None

    def __init__(self, config: TransformerConfig) -> None:
        self.config, self.finalize, self.attached = config, config.finalize_model_grads_func, False
        self.reports: dict[str, LayerReport] = {}
        self.microbatches: int | None = None  # in this step, if known
        self.listeners: list[Listener] = []

    def add_listener(self, listener: Listener) -> None:
        if listener not in self.listeners:
            self.listeners.append(listener)

    def __call__(self, model: list[nn.Module], *args: Any, **kwargs: Any) -> None:
        outer = EndOfStep._outer
        ends = outer is None and not self.postponed
        if outer is not None:
            for listener in self.listeners:
                outer.add_listener(listener)
        elif self.postponed:
            vars(model[0])[_POSTPONED] = self
        elif not self.attached:
            self.microbatches = microbatches_of_running_schedule()
        EndOfStep._outer = outer or self
        try:
            if ends:
                self.end_balancing(model)  # First, since Megatron's own check of the gradients cannot name a layer.
            if self.finalize is not None:
                self.finalize(model, *args, **kwargs)
        finally:
            EndOfStep._outer = outer
        if ends:
            self.tell_listeners()

    def tell_listeners(self) -> None:
        for listener in self.listeners:
            listener.end_step(self.microbatches)

    def end_balancing(self, model: list[nn.Module]) -> None:
        step = Step(model)
        balancers = step.balancers
        if not balancers or any(balancer.phase is Phase.STEP for balancer in balancers.values()):
            return  # The caller's own `Step` ends it.
        microbatches = {name: b.calls // b.host.calls_per_microbatch for name, b in balancers.items()}
        if self.microbatches is not None:
            require_counted(balancers, self.microbatches)
            if graphs_router(self.config):  # Replays are counted only on the device.
                microbatches = dict.fromkeys(balancers, self.microbatches)
        self.reports = step.end()
        # This loop offers no later moment before its optimizer and its checkpoint, and waits for the device anyway.
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            watch = FiniteWatch()
            watch.note(next(iter(balancers.values())).number, self.reports)
            watch.check()
        modules = (module for chunk in model for module in chunk.modules())
        routers = {module.balancer: module for module in modules if hasattr(module, "balancer")}
        for name, balancer in balancers.items():
            track(self.config, routers[balancer], self.reports[name], microbatches[name])
            note_equal_scopes(balancer, microbatches[name])
