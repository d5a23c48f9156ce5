"""Requested routes → kept routes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moe_plugin import registry
from moe_plugin.compat import require_on_device
from moe_plugin.config import MAX_ROUTES, Capacity, MoEConfig
from moe_plugin.dispatch.capacity import Budget, CapacityPolicy
from moe_plugin.dispatch.loan_plan import LoanPlan
from moe_plugin.dispatch.placement import nodes_of, on_device
from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group, gathered, group_rank, group_size
from moe_plugin.notices import warn_once
from moe_plugin.routing.router import RequestedRoutes
from moe_plugin_kernels import Backend, SlotOrder, count_slots, sort_slots


@dataclass(frozen=True)
class KeptRoutes:
    """This rank's routes after capacity, and the counts of every source in the expert group. All on the device.

    Attributes:
        experts: `[T,K]` int64; -1 where dropped or padding.
        weights: `[T,K]`, as requested: dropping does not renormalise.
        lost: `[T,K]` bool: requested and dropped.
        requested, kept: `[sources,N]` int64.
        tokens: `[sources]` int64, each source's T.
        loans: Who computes what, under `capacity.overflow=lend`.
    """

    experts: Tensor
    weights: Tensor
    lost: Tensor
    requested: Tensor
    kept: Tensor
    tokens: Tensor
    loans: LoanPlan | None = None


class Admission(nn.Module):
    """Applies the capacity policy. It is a module so that a forward hook can observe each `KeptRoutes`."""

    def __init__(self, config: MoEConfig, group: Group, max_tokens: int | None) -> None:
        super().__init__()
        self.group, self.num_experts, self.max_tokens = group, config.num_experts, max_tokens
        capacity, ranks = config.capacity, group_size(group)
        self.fair, self.drops_in_validation = capacity.order == "fair", capacity.drop_in_validation
        self.policy: CapacityPolicy | None = None  # None if no route is ever dropped
        self.lends_above: int | None = None  # the budget, if overflow is lent
        self._never_overflows = ranks == 1 and capacity.policy == "rank" and capacity.factor >= 1
        if capacity.policy == "dropless":
            if capacity != Capacity(max_tokens=capacity.max_tokens):
                warn_once("Apart from max_tokens, the capacity options have no effect under capacity.policy=dropless.")
        elif max_tokens is None:
            raise ConfigError(
                "needs one budget on all ranks; set <section>capacity.max_tokens to the most "
                "tokens that a rank passes in one forward.",
                "capacity.policy",
                capacity.policy,
                quoted=False,
            )
        else:
            budget = Budget(capacity.factor, config.top_k * max_tokens, ranks, config.num_experts // ranks, self.fair)
            if capacity.overflow == "drop":
                self.policy = registry.capacity_policies[capacity.policy](budget)
            elif ranks > 1:
                self.lends_above = budget.rows()
            if capacity.overflow == "lend" and (self.fair or not self.drops_in_validation):
                warn_once("capacity.order and capacity.drop_in_validation have no effect under capacity.overflow=lend.")

    @property
    def active_policy(self) -> CapacityPolicy | None:
        return self.policy if self.training or self.drops_in_validation else None

    @property
    def rows(self) -> int | None:
        """The most routes that one rank computes; None if there is no limit."""
        return self.lends_above if self.active_policy is None else self.active_policy.rows

    def forward(self, routes: RequestedRoutes, backend: Backend = "torch") -> KeptRoutes:
        if self._never_overflows:  # Not when the layer is built, since `shard` spreads its experts after that.
            warn_once("With one expert rank, capacity.policy=rank never drops or lends at a factor of 1 or more.")
        experts = routes.experts
        if experts.numel() * group_size(self.group) > MAX_ROUTES:
            raise ConfigError(f"{len(experts)} tokens a rank make over {MAX_ROUTES} routes; use smaller microbatches.")
        mine = count_slots(experts, self.num_experts, backend=backend) if routes.counts is None else routes.counts[:-1]
        requested, tokens = mine[None], experts.new_full((1,), len(experts))
        if group_size(self.group) > 1:
            everyone = gathered(torch.cat([mine, tokens])[None], self.group)
            requested, tokens = everyone[:, :-1], everyone[:, -1]
        check_tokens(tokens, len(experts), self.max_tokens)
        if (policy := self.active_policy) is None:
            lost = torch.zeros_like(experts, dtype=torch.bool)
            loans = None if self.lends_above is None else self._plan(requested, self.lends_above, backend)
            return KeptRoutes(experts, routes.weights, lost, requested, requested, tokens, loans)
        kept = policy.keep(requested)
        # Buffers are sized from `rows`, so a policy that breaks its word would write out of bounds.
        fits = (kept.sum(0).view(len(kept), -1).sum(1) <= policy.rows).all()
        holds = fits & ((kept >= 0) & (kept <= requested)).all()
        require_on_device(holds, "capacity.policy kept more routes than were requested, or than its `rows`.")
        lost = (self._queue_places(routes, backend) >= kept[group_rank(self.group)][experts]) & (experts >= 0)
        return KeptRoutes(experts.masked_fill(lost, -1), routes.weights, lost, requested, kept, tokens)

    def _plan(self, requested: Tensor, budget: int, backend: Backend) -> LoanPlan:
        return LoanPlan.of(requested, on_device(nodes_of(self.group), requested.device), budget, backend)

    def _queue_places(self, routes: RequestedRoutes, backend: Backend) -> Tensor:
        """Each route's place among this rank's routes to the same expert: by token or, if fair, by falling weight."""
        experts = routes.experts
        if not self.fair:
            return places_in_split(experts, sort_slots(experts, self.num_experts, backend=backend))
        by_weight = routes.weights.detach().flatten().argsort(descending=True, stable=True)
        queue = experts.flatten()[by_weight, None]
        places = places_in_split(queue, sort_slots(queue, self.num_experts, backend=backend)).flatten()
        return torch.empty_like(places).scatter_(0, by_weight, places).view_as(experts)


def places_in_split(experts: Tensor, slots: SlotOrder) -> Tensor:
    """Each slot's place among those with the same expert; undefined where `experts` is -1."""
    return slots.position - slots.offsets[experts]


def check_tokens(tokens: Tensor, mine: int, max_tokens: int | None) -> None:
    """Stop every rank if one of them has too many `tokens [ranks]`."""
    if max_tokens is None:
        return
    if mine > max_tokens:
        raise ConfigError(f"A forward has {mine} tokens, over capacity.max_tokens; raise that to at least {mine}.")
    if len(tokens) > 1:
        require_on_device(
            (tokens <= max_tokens).all(), "Another rank has more tokens than capacity.max_tokens; raise it."
        )


def common_tokens(tokens: Tensor, mine: int, max_tokens: int | None) -> int:
    """One T for the ranks along the last axis of `tokens`, for collectives of static shape."""
    if max_tokens is not None:
        return max_tokens
    require_on_device(
        (tokens == tokens[..., :1]).all(), "Ranks have unequal token counts; set capacity.max_tokens to the largest."
    )
    return mine
