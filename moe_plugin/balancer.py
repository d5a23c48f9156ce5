"""One layer's balancing state: its bias, and counters that advance in backward.

A forward cannot tell whether it is a recompute, an evaluation or a warm-up, but each training microbatch has exactly
one backward. So that is where routes are counted, counts are reduced, and the losses' gradients arise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from moe_plugin import registry
from moe_plugin.balance import Documents, Microbatch, Window
from moe_plugin.config import MoEConfig, Scope
from moe_plugin.errors import ConfigError
from moe_plugin.groups import TokenGroups
from moe_plugin.observer import Observer
from moe_plugin.routing import count_routes
from moe_plugin.schedule import Schedule, ever_positive, value_at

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
        self._tally: Tally | None = None
        self.number = 0  # of the current optimizer step
        self.step_scale: Tensor | float | None = None  # None outside a step
        self.microbatches = 0  # counted in this step
        self.prepass: list[Tensor] | None = None  # each forward's requested counts, while a prepass runs
        self.window: Window | None = None
        self.observer: Observer | None = None

    @property
    def groups(self) -> TokenGroups:
        return self._groups or TokenGroups.data_parallel()

    @property
    def tally(self) -> Tally:
        if self._tally is None or self._tally.counts.device != self.bias.device:
            self._tally = Tally(
                self.bias.new_zeros(2 * len(self.bias) + 1, dtype=torch.int64),
                self.bias.new_zeros(len(TERMS), 2, dtype=torch.float64),
                self.bias.new_zeros(len(self.bias), dtype=torch.int64),
            )
        return self._tally

    @property
    def coefficients(self) -> dict[str, Schedule]:
        """Each enabled term of `TERMS`, the main balance loss first."""
        terms: dict[str, Schedule] = {loss.scope: loss.coeff for loss in self.balance.losses}
        return terms | ({"z": self.z_loss_coeff} if ever_positive(self.z_loss_coeff) else {})

    @property
    def _idle(self) -> bool:
        return self.step_scale is None and self._loop_scale is None and not (self.coefficients or self.control.moves)

    def forward(
        self, weights: Tensor, logits: Tensor, scores: Tensor, experts: Tensor, documents: Documents | None
    ) -> Tensor:
        """`weights [T,K]` unchanged, with the counting and the losses hung on their backward."""
        if self.prepass is not None:
            self.prepass.append(count_routes(experts, len(self.bias)))
            return weights
        if not (self.training and torch.is_grad_enabled()):
            return weights
        if self._idle and self.observer is None:
            return weights
        if (self.control.moves or self.observer) and not weights.requires_grad:
            weights = weights.detach().requires_grad_()  # A frozen router's routes still steer the bias.
        z = logits.logsumexp(1, keepdim=True).square() if ever_positive(self.z_loss_coeff) else None
        needed = scores if self.balance.losses else scores.detach() if self.observer else None
        non_finite = (~logits.isfinite().all(1) & (experts[:, 0] >= 0)).sum()
        return _CountInBackward.apply(weights, needed, z, experts, non_finite, documents, self)

    def count_drops(self, weights: Tensor, dropped: Tensor) -> None:
        """Add `dropped [N]` to the step's counters if `weights` ever see a backward."""
        if self.training and weights.requires_grad and (self.step_scale is not None or self._loop_scale):

            def count(_: Tensor) -> None:
                self.tally.routes[1] += dropped

            weights.register_hook(count)

    def count(
        self,
        scores: Tensor | None,
        z: Tensor | None,
        experts: Tensor,
        documents: Documents | None,
        dtype: torch.dtype,
        observed_weights: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Count one microbatch. Returns the objective's gradients by `scores [T,N]` and by `z [T,1]`."""
        microbatch = Microbatch(experts, documents, len(self.bias), self.groups, self._per_token, dtype)
        if observed_weights is not None and scores is not None:
            if self.observer:
                self.observer.requested(microbatch, scores, observed_weights, self.tally.synchronized)
            if self._idle:
                return None, None
        scale, tally = self._scale(), self.tally
        by_scores = by_z = None
        for loss in self.balance.losses:
            if loss.scope == "exact_global" and self.window is None and self.microbatches:
                raise ConfigError(
                    "balance.scope=exact_global needs a routing prepass over the step's microbatches, and this loop "
                    "ran none; use Step.prepass or moe_plugin.megatron.with_prepass, or choose online_global."
                )
            share = microbatch.share(loss.scope, tally.synchronized, self.window)
            if loss.scope == "online_global":
                tally.synchronized.add_(microbatch.synchronized)
            assert scores is not None
            gradient = share.weights * share.load
            self._record(loss.scope, gradient * scores, share.weights)
            gradient = gradient * (value_at(loss.coeff, self.number) * scale)
            by_scores = gradient if by_scores is None else by_scores + gradient
        if z is not None:
            weights = microbatch.local_weights()
            self._record("z", weights * z, weights)
            by_z = weights * (value_at(self.z_loss_coeff, self.number) * scale)
        tally.routes[0] += microbatch.requested
        self.microbatches += 1
        return by_scores, by_z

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
        self.microbatches, self.window, self.step_scale = 0, None, None
        self.number += 1

    def _scale(self) -> Tensor | float:
        if self._loop_scale is not None:
            return self._loop_scale(self.step_scale)
        if self.step_scale is None:
            raise ConfigError(
                "This MoE layer has a balance loss, a z-loss or a bias rate, and nothing drives it; call Step.begin "
                "and Step.end around each step, or give the Trainer the LoadBalancing and ExpertBiasUpdate callbacks."
            )
        return self.step_scale

    def _record(self, term: str, weighted: Tensor, weights: Tensor) -> None:
        self.tally.terms[TERMS.index(term)] += torch.stack([weighted.sum(), weights.sum()])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow the model to its device, never to its dtype: bf16 cannot hold steps of 0.001.
        applied = fn(self.bias)
        self.bias = applied if applied.dtype == torch.float32 else self.bias.to(applied.device)
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self.bias = self.bias.float()  # Loading with `assign=True` takes the checkpoint's dtype.


class _CountInBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        scores: Tensor | None,
        z: Tensor | None,
        experts: Tensor,
        non_finite: Tensor,
        documents: Documents | None,
        balancer: Balancer,
    ) -> Tensor:
        ctx.save_for_backward(scores, z, experts, non_finite, weights if balancer.observer else None)
        ctx.documents, ctx.balancer = documents, balancer
        return weights.view_as(weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_weights: Tensor) -> tuple[Tensor | None, ...]:
        scores, z, experts, non_finite, weights = ctx.saved_tensors
        ctx.balancer.tally.non_finite.add_(non_finite)
        by_scores, by_z = ctx.balancer.count(scores, z, experts, ctx.documents, by_weights.dtype, weights)
        return by_weights, by_scores, by_z, None, None, None, None
