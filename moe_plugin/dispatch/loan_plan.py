"""Under lending, which rank computes which routes. Every rank derives the same answer from the gathered counts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_plugin_kernels import Backend
from moe_plugin_kernels.lending import plan_loans


@dataclass(frozen=True)
class LoanPlan:
    """Which rank computes which routes in one forward, under lending. All int64, on the device.

    Attributes:
        demand: `[P,E]`, each expert's routes, by owner.
        lenders: `[P]`, the one rank that each borrows from, or -1.
        borrowed: `[P,E]`, the routes that each takes of its lender's experts.
        held: `[P,2E]`, the routes that each computes: with its own experts, and then with its spare slots.
    """

    demand: Tensor
    lenders: Tensor
    borrowed: Tensor
    held: Tensor

    @staticmethod
    def of(requested: Tensor, nodes: Tensor, budget: int, backend: Backend = "torch") -> "LoanPlan":
        """From `requested [sources,N]`, and each rank's node `[P]`."""
        demand = requested.sum(0).view(nodes.shape[0], -1)
        lenders, borrowed = plan_loans(demand, nodes, budget, backend)
        own = demand.index_add(0, lenders.clamp(min=0), borrowed, alpha=-1)
        return LoanPlan(demand, lenders, borrowed, torch.cat([own, borrowed], 1))

    def deal(self, requested: Tensor, source: int, experts: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The slots `[T,K]` that compute the routes `experts` of `source`, and all sources' counts `[sources,2N]`.

        `places` are the routes' places among that source's routes to the same expert. Routes are numbered by expert,
        then source, then token, and each expert's are dealt to its holders in rank order.
        """
        ranks, local = self.demand.shape
        rank, expert = (torch.arange(size, device=experts.device) for size in (ranks, local))
        owners = torch.stack([rank, self.lenders.clamp(min=0)], 1)
        served = (owners[:, :, None] * local + expert).flatten()  # [2N] the expert whose matrices each slot holds
        order, sizes = served.argsort(stable=True), self.held.flatten()
        ends = sizes[order].cumsum(0)
        demand = self.demand.flatten()
        firsts = (demand.cumsum(0) - demand) + (requested.cumsum(0) - requested)  # [sources,N] first route numbers

        found = torch.searchsorted(ends, firsts[source][experts] + places, right=True)
        slots = order[found.clamp(max=len(order) - 1)].masked_fill(experts < 0, -1)
        stops = torch.empty_like(ends).scatter_(0, order, ends)
        overlap = torch.minimum(stops, (firsts + requested)[:, served]) - torch.maximum(
            stops - sizes, firsts[:, served]
        )
        return slots, overlap.clamp(min=0)
