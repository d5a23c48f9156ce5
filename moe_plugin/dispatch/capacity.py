"""Capacity policies: requested counts → kept counts.

Counts are `[sources,N]` int64. Rank q owns experts q·E to (q+1)·E. Everything is integer arithmetic on the device,
so every rank derives the same keep matrix with no host wait.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import torch
from torch import Tensor

from moe_plugin.errors import ConfigError


@dataclass(frozen=True)
class Budget:
    """What a capacity policy is built from.

    Attributes:
        factor: c, the capacity factor.
        routes: The most that one source can request: K · max_tokens.
        ranks: P.
        local_experts: E.
        fair: Whether `capacity.order` is `fair`.
    """

    factor: float
    routes: int
    ranks: int
    local_experts: int
    fair: bool

    def rows(self, shared_by: int = 1) -> int:
        """⌈c·K·T / shared_by⌉: a rank's limit, or with E each expert's. c counts as the decimal that was written."""
        rows = max(1, math.ceil(Fraction(str(self.factor)) * self.routes / shared_by))
        return min(rows, self.ranks * self.routes)  # No more can be requested.


class CapacityPolicy(Protocol):
    """Built as `policy(budget)`. Its `rows` is R, the most routes that it keeps for one destination rank."""

    rows: int

    def keep(self, requested: Tensor) -> Tensor:
        """The kept counts `[sources,N]`: at most `requested`, and a function of it alone."""


class RankCapacity:
    """One budget for all the experts of a destination rank."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.rows = budget, budget.rows()

    def keep(self, requested: Tensor) -> Tensor:
        if not self.budget.fair:
            return rank_keep(requested, self.rows, ranks=self.budget.ranks)
        demand = requested.sum(0).view(self.budget.ranks, -1)
        return _spread_drops(requested, _level(demand, self.rows).flatten())


class ExpertCapacity:
    """A private budget for each expert, pooled over sources."""

    def __init__(self, budget: Budget) -> None:
        self.fair, self.limit = budget.fair, budget.rows(shared_by=budget.local_experts)
        self.rows = self.limit * budget.local_experts

    def keep(self, requested: Tensor) -> Tensor:
        if self.fair:
            return _spread_drops(requested, requested.sum(0).clamp(max=self.limit))
        return _prefix(requested.T, self.limit).T


def rank_keep(requested: Tensor, budget: int, *, ranks: int | None = None) -> Tensor:
    """The `rank` policy in `tail` order: `requested [sources,N]` → kept `[sources,N]`.

    Each destination admits up to `budget` routes in order of local expert, then source. There are as many
    destination `ranks` as sources, unless given.
    """
    if requested.dim() != 2 or requested.is_floating_point():
        raise ConfigError(f"requested is {requested.dtype} {tuple(requested.shape)}; give integer counts [sources,N].")
    sources, experts = requested.shape
    ranks = sources if ranks is None else ranks
    if ranks < 1 or experts % ranks:
        raise ConfigError(f"requested has {experts} experts, which {ranks} ranks cannot share equally; pass ranks=.")
    if budget < 0:
        raise ConfigError(f"budget={budget} must not be negative.")
    queues = requested.T.reshape(ranks, -1)
    return _prefix(queues, min(budget, 2**62)).view(experts, sources).T.contiguous()


def _prefix(queues: Tensor, limit: int) -> Tensor:
    """Admit each row's counts from the left until they reach `limit`."""
    ahead = queues.cumsum(1) - queues
    return torch.minimum(queues, (limit - ahead).clamp(min=0))


def _level(demand: Tensor, limit: int) -> Tensor:
    """Cut the largest counts of each row of `demand [ranks,E]` to one level, so that it sums to at most `limit`."""
    ascending = demand.sort(1).values
    capped = torch.arange(demand.shape[1], 0, -1, device=demand.device)
    # If the i smallest stay whole, the others can each have this much; the best i gives the level.
    level = ((limit - (ascending.cumsum(1) - ascending)) // capped).amax(1, keepdim=True)
    kept, cut = torch.minimum(demand, level), demand > level
    return kept + (cut & (cut.cumsum(1) <= limit - kept.sum(1, keepdim=True)))


def _spread_drops(requested: Tensor, admitted: Tensor) -> Tensor:
    """Keep `admitted [N]` routes for each expert, with every source losing the same fraction to within one route."""
    sources, experts = requested.shape
    demand = requested.sum(0)
    # The rounding starts elsewhere for each expert, so that no source always takes the remainder.
    phase = demand * (torch.arange(experts, device=requested.device) % sources) // sources
    kept_so_far = (requested.cumsum(0) * admitted + phase) // demand.clamp(min=1)
    return kept_so_far.diff(dim=0, prepend=torch.zeros_like(kept_so_far[:1]))
