"""One layer's balancing state: its options, its bias, and the counters of the current step.

A forward cannot tell whether it is an evaluation or a warm-up, but a training microbatch always has a backward. So
that is where routes are counted, where counts are summed over ranks, and where the losses' gradients arise.
"""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from moe_plugin import compat, registry
from moe_plugin.agreement import require_same
from moe_plugin.balancing.bias import BiasController
from moe_plugin.balancing.bias_state import SelectionBias
from moe_plugin.balancing.calls import Call, Checkpoints
from moe_plugin.balancing.counters import TERMS, Counters, StepInputs
from moe_plugin.balancing.host import Host
from moe_plugin.balancing.losses import add_linear_loss, loss_and_gradient, switch
from moe_plugin.balancing.quantile import Quantile
from moe_plugin.balancing.report import LayerReport, Observer
from moe_plugin.balancing.scopes import Microbatch, Scopes
from moe_plugin.config import Balance, Bias, MoEConfig, Scope
from moe_plugin.config.schedules import value_at
from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group, group_size
from moe_plugin.notices import warn_once
from moe_plugin_kernels.torch_ops.scores import selection_scores
from moe_plugin_kernels.tracing import Handle

Gradients = tuple[Tensor | None, Tensor | None]  # for a valid token's scores ([N] or [T,N]), and its z-loss term []


class Phase(enum.Enum):
    IDLE = "between steps, or in a step that the host's own loop will end"
    PREPASS = "in the routing prepass"
    STEP = "between Step.begin and Step.end"


class Balancer(SelectionBias):
    """Counts one router's calls and gives the gradients of its losses. Only a `Step` changes its options and bias."""

    watch_only = False  # The host applies the losses and moves the bias, and the options only describe them.

    def __init__(self, options: MoEConfig, host: Host | None = None) -> None:
        super().__init__(applicable(options))
        self.host, self.handle = host or Host(), Handle(self)
        self.name: str | None = None  # The layer's name in reports, if that is not its path in the model.
        self.observer: Observer | None = None
        self._number = 0
        self._agreed_ranks = 1  # The size of the largest group that has compared its options.
        self._loss = registry.balance_losses[options.balance.loss]
        self._on_device: tuple[Counters, StepInputs] | None = None
        self._forget_step()

    def _forget_step(self) -> None:
        self._phase, self._calls, self._had_prepass = Phase.IDLE, 0, False
        self._microbatches: int | None = None  # as `Step.begin` was told
        self._prepass_sums: list[Tensor] = []

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def number(self) -> int:
        """The step at which schedules are read."""
        return self._number

    @property
    def calls(self) -> int:
        """The calls counted so far in this step. The replays of a CUDA graph are only counted on the device."""
        return self._calls

    @property
    def counters(self) -> Counters:
        return self._tensors()[0]

    @property
    def coefficients(self) -> dict[str, float]:
        """Each enabled term's coefficient in this step, the main load-balancing loss first."""
        # As in Megatron, a layer that serves several depths averages its balance losses over them, and sums its z-loss.
        factors = {"z": self.host.calls_per_microbatch}
        return {term: value_at(c, self._number) * factors.get(term, 1) for term, c in self.options.loss_terms.items()}

    @property
    def sums_scores(self) -> bool:
        """Whether anything reads `Microbatch.score_sums`."""
        return self.observer is not None or bool(self.options.loss_terms.keys() - {"instance", "z"})

    @property
    def counts_without_gradient(self) -> bool:
        """Whether a call has to be counted even if no gradient reaches its router."""
        bias = self.options.bias
        return self.observer is not None or (bias.moves and bias.with_frozen_router)

    @property
    def warming_up(self) -> bool:
        """Whether the host runs this backward only to prepare the capture of a CUDA graph."""
        return self.host.is_building_graphs() and not capturing(self.bias)

    def extra_repr(self) -> str:
        names = ("balance", "bias", "z_loss_coeff")
        return ", ".join(f"{name}={getattr(self.options, name)}" for name in names)

    def require_agreement(self, group: Group) -> None:
        """Collective. Refuses options that differ among the group's ranks. Only the first call communicates."""
        if not torch.compiler.is_compiling() and group_size(group) > self._agreed_ranks:
            require_same(self.options.__getstate__(), group)
            self._agreed_ranks = group_size(group)

    # Called by routers.

    def begin_call(self, router: Any, checkpoints: Checkpoints, may_train: bool) -> Call:
        """In each forward of `router`, which has a `weight`. A recompute gets the call that it repeats."""
        if may_train and not checkpoints.recomputing:
            self.host.before_training_forward(self)
        call = checkpoints.call_for(self, router.training)
        call.weight = _trained_weight(router)
        call.holds_bias, bias = self.host.holds_bias(router), self.options.bias
        if may_train and call.training and call.weight is None and self._moves_bias and not bias.with_frozen_router:
            warn_once("A frozen router keeps its selection bias; to move it anyway, set bias.with_frozen_router=true.")
        return call

    def add_to_prepass(self, requested: Tensor, score_sums: Tensor) -> None:
        self._prepass_sums.append(torch.cat([requested, score_sums]))

    def backward(self, call: Call, microbatch: Microbatch, differentiable: bool) -> Gradients:
        """Count a call, and give the gradients of its losses. `differentiable` is whether they reach anything.

        However many backward passes cross the call, it is counted once, and the router's `.grad` gets them once.
        """
        trained = call.weight is not None and call.weight.requires_grad
        destination = compat.gradient_destination(call.weight if trained else None)
        if destination is None or not (call.training or self._counts_in_eval_mode(trained, destination)):
            return None, None
        if self.warming_up:
            return self._warm_up(call, microbatch, differentiable, trained)
        if call.counted and not capturing(self.bias):
            if destination == "returned":
                return None, None
            gradients, call.undelivered = call.undelivered, (None, None)
            return gradients
        gradients = self._count(call, microbatch, differentiable, trained)
        call.counted, call.undelivered = True, gradients if destination == "returned" else (None, None)
        return gradients

    def _warm_up(self, call: Call, microbatch: Microbatch, differentiable: bool, trained: bool) -> Gradients:
        """Runs every kernel and collective that the capture will, and leaves the counters as they were."""
        counters, step = self._tensors()
        kept = [(tensor, tensor.clone()) for tensor in (counters.integers, counters.floats, step.requested_so_far)]
        gradients = self._count(call, microbatch, differentiable, trained)
        for tensor, before in kept:
            tensor.copy_(before)
        return gradients

    def _counts_in_eval_mode(self, trained: bool, destination: str) -> bool:
        """A model that was left in eval mode, as `from_pretrained` leaves it, is balanced if a step trains it."""
        if destination != "accumulated":
            return False
        counts = trained and self._in_step
        if self._has_work and not counts:
            warn_once(
                "A backward pass crossed an MoE layer in eval mode that is frozen or outside a Step, so it adds no "
                "balance loss and moves no bias. If you are training through it, call model.train()."
            )
        return counts

    @property
    def _in_step(self) -> bool:
        return self._phase is Phase.STEP or self.host.has_own_loop

    @property
    def _has_work(self) -> bool:
        return (bool(self.options.loss_terms) or self.options.bias.moves) and not self.watch_only

    @property
    def _moves_bias(self) -> bool:
        return self.options.bias.moves and not self.watch_only

    def _count(self, call: Call, microbatch: Microbatch, differentiable: bool, trained: bool) -> Gradients:
        counters, step = self._tensors()
        if self._has_work and not self._in_step:
            raise ConfigError(
                "This MoE layer has a balance loss, a z-loss or a bias rate, and nothing drives it; call Step.begin "
                "and Step.end around each step, or give Lightning's Trainer the LoadBalancing and ExpertBiasUpdate "
                "callbacks, or transformers' the BalancingCallback. "
                "Lightning's Tuner runs without callbacks, so for it set these values in them and not in the layer."
            )
        pool_scores = self.observer is not None or self._loss is not switch
        scopes = Scopes(microbatch, self.host, step, pool_scores, self._prepass_ran())
        if self.observer:
            self.observer.count(scopes, call.admitted)
        if not self._in_step:
            return None, None
        gradients: Gradients = None, None
        if not (differentiable or self.watch_only):
            counters.calls_without_loss.add_(1)
        elif self.options.loss_terms:
            gradients = self._add_losses(scopes, counters, step)
        if "online_global" in self.options.loss_terms:
            step.requested_so_far.add_(scopes.over_all_ranks[0])
        counters.requested.add_(microbatch.requested)
        counters.non_finite.add_(microbatch.non_finite)
        if call.admitted and call.admitted.dropped is not None:
            counters.dropped.add_(call.admitted.dropped)
        if self.observer and "exact_global" in self.options.loss_terms:
            counters.score_sums.add_(microbatch.score_sums)
        if self._moves_bias:
            self._count_for_bias(microbatch, call.holds_bias or not (trained or self.options.bias.with_frozen_router))
        counters.calls.add_(1)
        self._calls += not (self.host.is_building_graphs() or capturing(self.bias))
        return gradients

    def _prepass_ran(self) -> bool | None:
        if "exact_global" not in self.options.loss_terms:
            return False
        if capturing(self.bias):
            return None  # The graph will serve steps with and without a prepass.
        if not self._had_prepass and self._calls and self._microbatches != 1:
            raise ConfigError(
                "needs a routing prepass over the step's microbatches, and this loop "
                "ran none; use Step.prepass or moe_plugin.megatron.with_prepass, or choose online_global.",
                "balance.scope",
                "exact_global",
                quoted=False,
            )
        return self._had_prepass

    def _add_losses(self, scopes: Scopes, counters: Counters, step: StepInputs) -> Gradients:
        microbatch = scopes.microbatch
        factors = step.coefficients * self.host.loss_scale(step.loss_scale if self._microbatches else None)
        grad_scores = grad_z = None
        for term in self.options.loss_terms:
            total, factor = counters.losses[term], factors[TERMS.index(term)]
            if term == "z":
                grad_z = add_linear_loss(total, microbatch.z_sum, scopes.local, factor, microbatch)
                continue
            scope = cast(Scope, term)
            if self._loss is switch and (pool := scopes.pool(scope)):
                gradient = add_linear_loss(total, microbatch.score_sums, pool, factor, microbatch)
            else:
                batches = scopes.batches(scope)
                sums, gradient = loss_and_gradient(self._loss, batches, microbatch)
                total.add_(sums)
                gradient = (gradient * (batches.token_weights * factor)).to(microbatch.weights.dtype)
            grad_scores = gradient if grad_scores is None else grad_scores + gradient
        return grad_scores, grad_z

    def _count_for_bias(self, microbatch: Microbatch, frozen: bool) -> None:
        counters, controller = self.counters, self.controller
        if frozen:
            counters.frozen_calls.add_(1)
        elif type(controller) is Quantile:  # A subclass may have another `statistic`.
            counters.statistic.add_(controller.count_by_kernel(microbatch, self.bias, self.options))
        elif isinstance(controller, BiasController) and counters.statistic.numel():
            scores = selection_scores(*microbatch.selected_on)
            counters.statistic.add_(controller.statistic(scores, self.bias, microbatch.experts))

    # Called by `Step` alone, once the model is built.

    def balance_with(self, changes: Mapping[str, Any]) -> Balance:
        return dataclasses.replace(self.options.balance, **changes)

    def configure(self, **changes: Any) -> None:
        previous, self._options = self.options, applicable(dataclasses.replace(self.options, **changes))
        self._loss, self._agreed_ranks = registry.balance_losses[self.options.balance.loss], 1
        if previous.bias.controller != self.options.bias.controller:
            self._build_controller()
            self._on_device = None  # Its statistic may have another shape.
        self._write_coefficients()

    def go_to_step(self, number: int) -> None:
        if number != self._number:
            self._number = number
            self._write_coefficients()

    def begin_step(self, microbatches: int, loss_scale: Tensor | float) -> None:
        self._phase, self._microbatches = Phase.STEP, microbatches
        scale = self._tensors()[1].loss_scale
        # Use `fill_`: copying a number from the host would synchronise the GPU.
        scale.fill_(loss_scale.detach().reshape(()) if isinstance(loss_scale, Tensor) else loss_scale)
        scale.div_(microbatches)

    def begin_prepass(self) -> None:
        self._phase, self._prepass_sums = Phase.PREPASS, []

    def end_prepass(self) -> tuple[Tensor, int]:
        """This rank's counts and score sums `[2N]` over the prepass, and its number of forwards."""
        self._phase = Phase.STEP if self._microbatches else Phase.IDLE
        forwards, self._prepass_sums = self._prepass_sums, []
        return sum(forwards, torch.zeros_like(self._tensors()[1].prepass[:-1])), len(forwards)

    def use_prepass(self, totals: Tensor, forwards: int) -> None:
        step, self._had_prepass = self._tensors()[1], forwards > 0
        step.prepass[:-1].copy_(totals)
        step.prepass_forwards.fill_(forwards)

    def restart_step(self) -> None:
        counters, step = self._tensors()
        counters.clear()
        step.requested_so_far.zero_()
        self._calls = 0

    def discard_step(self) -> None:
        if self._on_device is not None:
            self.restart_step()
            self._tensors()[1].prepass_forwards.zero_()
        self._forget_step()

    def end_step(self, totals: Counters, skipped: Tensor | bool, microbatches: int | None) -> LayerReport:
        """`totals` are all ranks' counters. `microbatches` is None if the host's loop does not tell."""
        if self._moves_bias:
            self._move_bias(totals, value_at(self.options.bias.rate, self._number), skipped)
        sums = {term: totals.losses[term] for term in self.options.loss_terms}
        losses = {term: (total / weight.clamp(min=1e-30)).float() for term, (total, weight) in sums.items()}
        calls = (totals.calls - totals.calls_without_loss) * totals.requested.any()
        if microbatches is None:
            calls = calls.sign()
        else:
            calls = calls / (microbatches * self.host.calls_per_microbatch * group_size(self.host.groups.batch))
        kept = totals.requested - totals.dropped
        report = LayerReport(totals.requested, kept, losses, self.coefficients, totals.non_finite, calls.float())
        if self.observer:
            self.observer.end_step(report, totals.score_sums)
        self.discard_step()
        self.go_to_step(self._number + 1)
        return report

    def _tensors(self) -> tuple[Counters, StepInputs]:
        """Made on first use, since a model may be built on another device than it runs on."""
        device, size = self.bias.device, self.options.num_experts
        if self._on_device is None or self._on_device[0].integers.device != device:
            require_warm_up(self.bias)
            statistic_shape = getattr(self.controller, "statistic_shape", (0,))
            with torch.inference_mode(False):  # An evaluation may come first, and training must still change them.
                self._on_device = Counters.zeros(size, statistic_shape, device), StepInputs(size, device)
            self._write_coefficients()
        return self._on_device

    def _write_coefficients(self) -> None:
        """They live on the device, so that a replayed CUDA graph follows their schedules."""
        for term, value in self.coefficients.items() if self._on_device else ():
            self._tensors()[1].coefficients[TERMS.index(term)].fill_(value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model is neither watched nor inside a step."""
        return super().__getstate__() | {"observer": None, "_on_device": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_step()


def applicable(options: MoEConfig) -> MoEConfig:
    """No loss and no bias can move a hash layer's routes. So one config, or one callback, can serve a whole model."""
    return dataclasses.replace(options, balance=Balance(), bias=Bias()) if options.hash_vocab_size else options


def _trained_weight(router: Any) -> Tensor | None:
    """None if the router is frozen. It is also frozen under a LoRA adapter, which is saved without the bias."""
    parametrized = is_parametrized(router, "weight")
    weight = next(router.parametrizations.weight.parameters()) if parametrized else router.weight
    return weight if weight.requires_grad else None


def capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured on the device of `tensor`."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def require_warm_up(tensor: Tensor) -> None:
    """Counters that were first made during a capture would be zeroed again by each replay."""
    if capturing(tensor):
        raise ConfigError("An MoE layer is being captured in a CUDA graph before it has run; warm it up first.")
