"""One layer's balancing state: its bias, and counters that advance in backward.

A forward cannot tell whether it is a recompute, an evaluation or a warm-up, but each training microbatch has exactly
one backward. So that is where routes are counted, counts are reduced, and the losses' gradients arise.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from moe_plugin import registry
from moe_plugin.balancing.losses import Documents, Microbatch, Window
from moe_plugin.balancing.observer import Observer
from moe_plugin.config import MoEConfig, Scope
from moe_plugin.config.schedules import Schedule, ever_positive, value_at
from moe_plugin.errors import ConfigError
from moe_plugin.groups import TokenGroups
from moe_plugin.routing.scores import count_routes
from moe_plugin_kernels.tracing import Handle

TERMS: tuple[str, ...] = (*get_args(Scope), "z")


@dataclass(frozen=True)
class Tally:
    """One step's counters. They are not buffers, which DDP overwrites with rank 0's and casts round."""

    counts: Tensor  # [2N+1] int64: `routes` and `non_finite` as one tensor, for one reduction
    terms: Tensor  # [len(TERMS),2] fp64: each loss's weighted sum over this rank's tokens, and the sum of the weights
    synchronized: Tensor  # [N] int64: all ranks' requested routes so far, for Eq. 32

    @property
    def routes(self) -> Tensor:
        """`[2,N]`: this rank's requested and dropped routes."""
        return self.counts[:-1].view(2, -1)

    @property
    def non_finite(self) -> Tensor:
        """`[]`: this rank's tokens, padding aside, with a logit that is infinite or NaN."""
        return self.counts[-1]


@dataclass(frozen=True)
class Agenda:
    """What a step's backwards need to know of it, on the device, where a replayed CUDA graph finds it up to date."""

    factors: Tensor  # [len(TERMS)] fp64: each coefficient, times the step's factor on a microbatch's loss
    window: Tensor  # [N+1] int64: a `Window`'s counts and then its microbatches, which are 0 if there is none


@dataclass(frozen=True)
class Routed:
    """What the router's kernel makes of one rank's microbatch. Padding counts for nothing."""

    experts: Tensor  # [T,K] int64; -1 at padding
    weights: Tensor  # [T,K]
    counts: Tensor  # [N+1] int64: requested routes, then the tokens with a logit that is not finite
    sums: Tensor  # [N+2] fp64: over tokens, of the scores, of the squared log-sum-exps, and of 1


class Balancer(nn.Module):
    """Driven by a `Step`. `groups` defaults to plain data parallelism.

    Args:
        loop_scale: the `Step`'s factor on a microbatch's loss, if any → the true one; Megatron's schedule has its own.
        per_token: the loop sums over tokens and divides by their number at the end of the step.
    """

    bias: Tensor

    def __init__(
        self,
        config: MoEConfig,
        groups: TokenGroups | None = None,
        loop_scale: Callable[[Tensor | float | None], Tensor | float] | None = None,
        per_token: bool = False,
    ) -> None:
        super().__init__()
        self.balance, self.control, self.z_loss_coeff = config.balance, config.bias, config.z_loss_coeff
        self.register_buffer("bias", torch.zeros(config.num_experts, dtype=torch.float32))
        self._groups, self._loop_scale, self._per_token = groups, loop_scale, per_token
        self._state: tuple[Tally, Agenda] | None = None
        self.handle = Handle(self)
        self.number = 0  # of the current optimizer step
        self._step_scale: Tensor | float | None = None
        self.microbatches = 0  # counted in this step; the replay of a CUDA graph goes unseen here
        self.prepass = None
        self._window: Window | None = None
        self.observer: Observer | None = None

    @property
    def groups(self) -> TokenGroups:
        return self._groups or TokenGroups.data_parallel()

    @property
    def step_scale(self) -> Tensor | float | None:
        """The factor on each microbatch's loss; None outside a step. Setting it reads the schedules at `number`."""
        return self._step_scale

    @step_scale.setter
    def step_scale(self, scale: Tensor | float | None) -> None:
        self._step_scale = scale
        self._write_agenda()

    @property
    def prepass(self) -> list[Tensor] | None:
        """Each forward's requested counts, while a prepass runs."""
        return self._prepass

    @prepass.setter
    def prepass(self, forwards: list[Tensor] | None) -> None:
        # A compiled forward reads the flag, as it would be compiled again for each length of the list.
        self._prepass, self.in_prepass = forwards, forwards is not None

    @property
    def window(self) -> Window | None:
        return self._window

    @window.setter
    def window(self, window: Window | None) -> None:
        self._window = window
        self._write_agenda()

    @property
    def tally(self) -> Tally:
        return self._on_device()[0]

    @property
    def _agenda(self) -> Agenda:
        return self._on_device()[1]

    def _on_device(self) -> tuple[Tally, Agenda]:
        """These tensors only ever change in place, since a CUDA graph holds their addresses."""
        if self._state is None or self._state[0].counts.device != self.bias.device:
            size = len(self.bias)
            whole, real = (functools.partial(self.bias.new_zeros, dtype=kind) for kind in (torch.int64, torch.float64))
            with torch.inference_mode(False):  # An evaluation may come first, and training must still change them.
                tally = Tally(whole(2 * size + 1), real(len(TERMS), 2), whole(size))
                self._state = tally, Agenda(real(len(TERMS)), whole(size + 1))
            self._write_agenda()
        return self._state

    @property
    def coefficients(self) -> dict[str, Schedule]:
        """Each enabled term of `TERMS`, the main balance loss first."""
        terms: dict[str, Schedule] = {loss.scope: loss.coeff for loss in self.balance.losses}
        return terms | ({"z": self.z_loss_coeff} if ever_positive(self.z_loss_coeff) else {})

    @property
    def _idle(self) -> bool:
        return self.step_scale is None and self._loop_scale is None and not (self.coefficients or self.control.moves)

    def count_drops(self, dropped: Tensor) -> None:
        """In backward: add `dropped [N]` to the step's counters."""
        if self.step_scale is not None or self._loop_scale:
            self.tally.routes[1].add_(dropped)

    def count_routed(
        self, routed: Routed, scores: Callable[[], Tensor], documents: Documents | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """In backward: count one microbatch. `scores` gives `[T,N]`, if the instance scope or an observer needs them.

        Returns the objective's gradients by a valid token's scores (`[N]` or `[T,N]`) and squared log-sum-exp `[]`.
        """
        size, dtype, scores = len(self.bias), routed.weights.dtype, functools.cache(scores)
        requested, (mass, z_and_tokens) = routed.counts[:size], routed.sums.split([size, 2])
        microbatch = Microbatch(routed.experts, documents, size, self.groups, self._per_token, dtype, requested)
        if self.observer:
            if capturing(self.bias):
                raise ConfigError("A monitor would count nothing when this CUDA graph is replayed; close it first.")
            self.observer.requested(microbatch, scores(), routed.weights, self.tally.synchronized)
        if self._idle:
            return None, None
        factors, tally = self._factors(), self.tally
        by_scores = by_z = None
        for loss in self.balance.losses:
            window = self._window_of(microbatch) if loss.scope == "exact_global" else None
            share = microbatch.share(loss.scope, tally.synchronized, window)
            if loss.scope == "online_global":
                tally.synchronized.add_(microbatch.synchronized)
            if loss.scope == "instance":
                weights = _tensor(share.weights, routed.weights)
                sums = torch.stack([(weights * share.load * scores()).sum(), weights.sum()])
            else:
                sums = torch.stack([(share.load * mass).sum(), z_and_tokens[1]]) * share.weights
            tally.terms[TERMS.index(loss.scope)].add_(sums)
            gradient = share.load * (share.weights * factors[loss.scope])
            by_scores = gradient if by_scores is None else by_scores + gradient
        if "z" in factors:
            weight = microbatch.local_weights
            tally.terms[TERMS.index("z")].add_(z_and_tokens * weight)
            by_z = _tensor(weight * factors["z"], routed.weights)
        tally.routes[0].add_(requested)
        tally.non_finite.add_(routed.counts[size])
        self.microbatches += 1
        return None if by_scores is None else by_scores.to(dtype), by_z

    def count(
        self,
        scores: Tensor,
        z: Tensor | None,
        experts: Tensor,
        documents: Documents | None,
        dtype: torch.dtype,
        weights: Tensor,
    ) -> None:
        """Count a microbatch of another router, from its `scores [T,N]` and squared log-sum-exps `z [T,1]`."""
        valid = experts[:, :1] >= 0
        columns = torch.cat([scores, torch.zeros_like(valid) if z is None else z, valid], 1)
        non_finite = (scores.sum(1, keepdim=True).isnan() & valid).sum(0)
        counts = torch.cat([count_routes(experts, len(self.bias)), non_finite])
        routed = Routed(experts, weights.to(dtype), counts, columns.where(valid, 0).sum(0).double())
        self.count_routed(routed, lambda: scores, documents)

    def move_bias(self, requested: Tensor, skipped: Tensor | bool) -> None:
        """Apply the controller to the whole step's `requested [N]`, in place, since savers hold the tensor."""
        if self.control.moves:
            controller = registry.bias_controllers[self.control.controller]
            moved = controller(self.bias, requested, value_at(self.control.rate, self.number))
            if isinstance(skipped, Tensor):
                self.bias.copy_(torch.where(skipped.to(moved.device, torch.bool), self.bias, moved))
            elif not skipped:
                self.bias.copy_(moved)

    def close_step(self) -> None:
        for counter in vars(self.tally).values():
            counter.zero_()
        self.microbatches, self._window, self.step_scale = 0, None, None
        self.number += 1

    def _factors(self) -> Mapping[str, Tensor | float]:
        """Each enabled term's coefficient, times the loop's factor on this microbatch's loss."""
        if self._loop_scale is not None:
            scale = self._loop_scale(self.step_scale)
            scale = scale.reshape(()) if isinstance(scale, Tensor) else scale
            return {term: value_at(coeff, self.number) * scale for term, coeff in self.coefficients.items()}
        if self.step_scale is None:
            raise ConfigError(
                "This MoE layer has a balance loss, a z-loss or a bias rate, and nothing drives it; call Step.begin "
                "and Step.end around each step, or give the Trainer the LoadBalancing and ExpertBiasUpdate callbacks."
            )
        return {term: self._agenda.factors[TERMS.index(term)] for term in self.coefficients}

    def _window_of(self, microbatch: Microbatch) -> Window | None:
        if capturing(self.bias):
            # The graph will serve steps with and without a prepass, so the device chooses.
            requested, microbatches = self._agenda.window[:-1], self._agenda.window[-1]
            return Window(requested.where(microbatches > 0, microbatch.synchronized), microbatches.clamp(min=1))
        if self.window is None and self.microbatches:
            raise ConfigError(
                "balance.scope=exact_global needs a routing prepass over the step's microbatches, and this loop "
                "ran none; use Step.prepass or moe_plugin.megatron.with_prepass, or choose online_global."
            )
        return self.window

    def _write_agenda(self) -> None:
        """By fills, which unlike a copy from the host wait for nothing."""
        agenda, scale = self._agenda, self._step_scale
        if scale is not None and self._loop_scale is None:
            for term, coeff in self.coefficients.items():
                factor = agenda.factors[TERMS.index(term)]
                factor.fill_(scale.detach().reshape(()) if isinstance(scale, Tensor) else scale)
                factor.mul_(value_at(coeff, self.number))
        if "exact_global" in self.coefficients:
            agenda.window[-1].fill_(self._window.microbatches if self._window else 0)
            if self._window:
                agenda.window[:-1].copy_(self._window.requested)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow the model to its device, never to its dtype: bf16 cannot hold steps of 0.001.
        applied = fn(self.bias)
        self.bias = applied if applied.dtype == torch.float32 else self.bias.to(applied.device)
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self.bias = self.bias.float()  # Loading with `assign=True` takes the checkpoint's dtype.


def _tensor(value: Tensor | float, like: Tensor) -> Tensor:
    """A number arrives by a fill, which unlike a copy from the host waits for nothing."""
    return value.to(like.dtype) if isinstance(value, Tensor) else like.new_full((), value)


def capturing(state: Tensor) -> bool:
    return state.is_cuda and torch.cuda.is_current_stream_capturing()
