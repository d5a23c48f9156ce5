"""One call of a router, from its forward to its backward, and the pairing of a recompute with the call it repeats."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_plugin import compat
from moe_plugin.notices import warn_once


@dataclass(frozen=True)
class Admitted:
    """What capacity did with one call's routes on this rank."""

    shape: tuple[int, ...]  # of the tokens before they were flattened, which gives their positions
    dropped: Tensor | None = None  # [N] int64; None if nothing can be dropped
    lost: Tensor | None = None  # [T,K] bool, likewise
    requested: Tensor | None = None  # [sources,N], for the whole expert group, if the dispatcher shows it
    kept: Tensor | None = None  # likewise
    held: Tensor | None = None  # [ranks,2E] under lending: routes to each rank's own experts, then to borrowed ones


class Call:
    """A recompute shares the `Call` of its forward, so it takes the same routes, and the pair is counted once.

    Operators of a compiled graph cannot pass a Python object, so they pass its `ticket`, a number on the host.
    """

    _by_number: ClassVar[weakref.WeakValueDictionary[int, "Call"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, balancer: Any, training: bool) -> None:
        self.balancer, self.training = balancer, training
        self.weight: Tensor | None = None  # the router's, unless it is frozen
        self.holds_bias = False
        # The first forward's routes, [T,K] each. Our router keeps them if the call may be recomputed.
        self.experts: Tensor | None = None
        self.weights: Tensor | None = None
        self.admitted: Admitted | None = None
        self.counted = False
        # The gradients of the losses, if `autograd.grad` got them and `.grad` has not yet.
        self.undelivered: tuple[Tensor | None, Tensor | None] = None, None
        self._number = next(self._numbers)
        self._by_number[self._number] = self

    def first_weights(self, weights: Tensor) -> Tensor:
        """A recompute also takes the first forward's weights, since capacity may choose its drops by them."""
        if self.experts is None:
            return weights
        self.weights = (weights if self.weights is None else self.weights).clone()
        return self.weights.clone()

    def ticket(self) -> Tensor:
        """The call lives at least as long as the tensor's memory, which the router saves for backward."""
        ticket = torch.full((1,), self._number, dtype=torch.float64, device="cpu")
        vars(ticket.untyped_storage())["call"] = self
        return ticket

    @classmethod
    def of(cls, ticket: Tensor) -> "Call | None":
        """None if no backward can follow, in which case nothing has kept the call."""
        return cls._by_number.get(int(ticket.tolist()[0]))


@dataclass
class _Calls:
    """One router's calls inside one checkpointed region. The region holds this, and so frees it when it is freed."""

    calls: list[Call] = field(default_factory=list)
    backward: int | None = None  # the backward pass that last recomputed the region
    repeated: int = 0  # how many of the calls that pass has repeated


def _calls_in(region: Any, balancer: Any) -> _Calls:
    return vars(region).setdefault("moe_plugin_calls", {}).setdefault(id(balancer), _Calls())


class Checkpoints:
    """The activation checkpoints around the forward that is running.

    Args:
        nested: whether that forward runs inside an autograd function, such as a reentrant checkpoint.
        compiled: whether it is an operator of a compiled graph.
    """

    def __init__(self, nested: bool, compiled: bool) -> None:
        frames, recomputed = compat.checkpoint_frames()
        functions = compat.running_autograd_functions() if nested else []
        self.non_reentrant = bool(frames) or recomputed is not None
        self.regions = [*frames, *functions]
        self._backward = compat.backward_id()
        self._recomputed = recomputed
        # A compiled backward graph recomputes by itself, in whatever order suits it.
        self._unordered = compiled and recomputed is None and not functions
        if recomputed is None and self._backward is not None:
            self._recomputed = compat.current_autograd_node()

    @property
    def recomputing(self) -> bool:
        return self._recomputed is not None

    def call_for(self, balancer: Any, training: bool) -> Call:
        """The call that this forward repeats, or else a new one."""
        call = self._repeated(balancer) if self.recomputing else None
        call = call or Call(balancer, training)
        for region in self.regions:
            _calls_in(region, balancer).calls.append(call)
        return call

    def _repeated(self, balancer: Any) -> Call | None:
        known = _calls_in(self._recomputed, balancer) if hasattr(self._recomputed, "__dict__") else _Calls()
        if known.backward != self._backward:
            known.backward, known.repeated = self._backward, 0
        known.repeated += 1
        if known.repeated <= len(known.calls) and not (self._unordered and len(known.calls) > 1):
            return known.calls[known.repeated - 1]
        warn_once(
            "An MoE layer ran during backward, and cannot tell which forward this repeats, so it selects its experts "
            "again. If the input is not bit-equal they may differ; checkpoint each call of a layer by itself, with "
            "torch.utils.checkpoint outside torch.compile."
        )
        call = Call(balancer, balancer.training)
        known.calls.append(call)
        known.repeated = len(known.calls)
        return call
