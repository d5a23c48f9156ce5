"""The balance loss (Eq. 30) under each scope of Table 19.

Every scope is one rank's share ℓ = Σₜ wₜ · N · f(t)·pₜ of the loss, for hard fractions f and token weights w, such
that summing ℓ over token shards and averaging it over data replicas and microbatches gives the mean over balance
batches. That is how DDP and Megatron combine gradients, so the strength does not depend on the layout.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from moe_plugin.config import Scope
from moe_plugin.errors import ConfigError
from moe_plugin.groups import TokenGroups, summed
from moe_plugin.routing.scores import count_routes


def balance_loss(scores: Tensor, experts: Tensor) -> Tensor:
    """Eq. 30, unscaled, from `scores [T,N]` and the requested `experts [T,K]`. It reads 1 at balance."""
    if scores.dim() != 2 or experts.dim() != 2 or len(scores) != len(experts):
        shapes = f"{tuple(scores.shape)} and {tuple(experts.shape)}"
        raise ConfigError(f"scores and experts have shapes {shapes}; give [T,N] and [T,K].")
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    load = relative_load(count_routes(experts, scores.shape[1]), scores.dtype)
    return (load * scores).sum() / max(len(scores), 1)


def relative_load(counts: Tensor, dtype: torch.dtype) -> Tensor:
    """N·f: each count of `[...,N]` over their mean; zero where there are none."""
    return counts.to(dtype) * counts.shape[-1] / counts.sum(-1, keepdim=True).clamp(min=1)


@dataclass(frozen=True)
class Documents:
    """Each token's document, numbered alike on all ranks that share the microbatch. Some may be empty."""

    index: Tensor  # [T] int64, below `count`
    count: int


@dataclass(frozen=True)
class Window:
    """The whole step, as its prepass saw it."""

    requested: Tensor  # [N] over all ranks and microbatches
    microbatches: int | Tensor


@dataclass(frozen=True)
class Share:
    """One rank's part of one loss. The gradient of ℓ by a valid token's scores is `weights * load`."""

    load: Tensor  # [N]: N·f; [T,N] for the instance scope
    weights: Tensor | float  # [] for all tokens; [T,1] for the instance scope, zero at padding


@dataclass
class Microbatch:
    """One rank's requests in one microbatch. Scopes that pool over the same ranks share one reduction."""

    experts: Tensor  # [T,K], -1 at padding
    documents: Documents | None  # given if the instance scope is on
    num_experts: int
    groups: TokenGroups
    per_token: bool  # The loop sums over tokens and divides at the end of the step.
    dtype: torch.dtype
    requested: Tensor  # [N] int64: the histogram of `experts`

    @cached_property
    def synchronized(self) -> Tensor:
        return summed(self.requested, self.groups.batch)

    @cached_property
    def _by_sequence_group(self) -> Tensor:
        return summed(self.requested, self.groups.sequence)

    @cached_property
    def _by_document(self) -> Tensor:
        return summed(self._own_by_document(), self.groups.sequence)

    def _own_by_document(self) -> Tensor:
        assert self.documents is not None
        bins = torch.where(self.experts < 0, -1, self.documents.index[:, None] * self.num_experts + self.experts)
        return count_routes(bins, self.documents.count * self.num_experts).view(-1, self.num_experts)

    def pooled(self, scope: Scope, scores: Tensor, mass: Tensor) -> Tensor:
        """`[2,batches,N]` fp64: the counts and summed scores of this microbatch's balance batches, over all ranks.

        `scores [T,N]` are zero at padding, and sum to `mass [N]`. They travel in the reduction that `share` needs for
        the counts, so if this is called first it costs no collective.
        """
        if scope == "local":
            return torch.stack([self.requested.double(), mass.double()])[:, None]
        counts, group, name = self.requested, self.groups.batch, "synchronized"
        if scope in ("instance", "microbatch"):
            group, name = self.groups.sequence, "_by_sequence_group"
            if self.documents:
                counts, name = self._own_by_document(), "_by_document"
                mass = scores.new_zeros(counts.shape).index_add_(0, self.documents.index, scores)
        both = summed(torch.stack([counts.double(), mass.double()]), group)
        setattr(self, name, both[0].long())
        both = both.view(2, -1, self.num_experts)
        return both if scope == "instance" else both.sum(1, keepdim=True)

    def share(self, scope: Scope, earlier: Tensor, window: Window | None) -> Share:
        """`earlier [N]` holds the synchronized counts of the step's previous microbatches."""
        if scope == "local":
            return Share(relative_load(self.requested, self.dtype), self.local_weights)
        if scope == "instance":
            assert self.documents is not None
            routes, index = self._by_document.sum(1, keepdim=True), self.documents.index
            weights = (self.experts[:, :1] >= 0).to(self.dtype) * self._weights(routes[index] * (routes > 0).sum(), 1)
            return Share(relative_load(self._by_document, self.dtype)[index], weights)
        if scope == "microbatch":
            counts = self._by_document.sum(0) if self.documents else self._by_sequence_group
            return Share(relative_load(counts, self.dtype), self._weights(counts.sum(), 1))
        if scope == "exact_global" and window:
            parts = self.groups.replicas * window.microbatches
            return Share(relative_load(window.requested, self.dtype), self._weights(window.requested.sum(), parts))
        # In a step of one microbatch, exact_global is synchronized.
        counts = earlier + self.synchronized if scope == "online_global" else self.synchronized
        return Share(relative_load(counts, self.dtype), self._weights(self.synchronized.sum(), self.groups.replicas))

    @cached_property
    def local_weights(self) -> Tensor | float:
        """Token weights of a mean over this rank's own tokens."""
        return self._weights(self.requested.sum(), 1 / self.groups.shards)

    def _weights(self, routes: Tensor, averaged_over: float | Tensor) -> Tensor | float:
        """1/tokens for a balance batch of `routes`, times the number of parts that the loop will average it over."""
        if self.per_token:
            return 1.0
        return (averaged_over * self.experts.shape[1]) / routes.clamp(min=1).to(self.dtype)


def narrowest_equal(scope: Scope, groups: TokenGroups, microbatches: int) -> Scope:
    """The narrowest scope that gives the same loss as `scope` in this layout."""
    if scope in ("online_global", "exact_global") and microbatches == 1:
        scope = "synchronized"
    if scope == "synchronized" and groups.replicas == 1:
        scope = "microbatch"
    return "local" if scope == "microbatch" and groups.shards == 1 else scope
