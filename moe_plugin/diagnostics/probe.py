"""Enters one layer's routes on one rank into the ledger. They count in backward, and nothing waits for the device."""

import functools
import random
from collections.abc import Callable, Hashable

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.balancing.losses import Microbatch, narrowest_equal
from moe_plugin.balancing.step import LayerReport
from moe_plugin.diagnostics import updates
from moe_plugin.diagnostics.ledger import Ledger, Table
from moe_plugin.diagnostics.names import TERMS
from moe_plugin.diagnostics.site import Site
from moe_plugin.diagnostics.stopwatch import Stopwatch
from moe_plugin.errors import ConfigError
from moe_plugin.groups import gathered, group_rank, summed
from moe_plugin.routing.router import RequestedRoutes
from moe_plugin.routing.scores import count_routes


class Probe:
    """The `Observer` of a site's balancer."""

    def __init__(self, site: Site, ledger: Ledger) -> None:
        self.site, self.layer, self.balancer = site, site.layer, site.balancer
        if self.balancer.observer is not None:
            raise ConfigError(f"Layer {self.layer.name!r} already has a monitor; close that one, or use it alone.")
        self.balancer.observer = self
        self.stopwatch = Stopwatch(site.module, site.shared, lambda: site.module.training and not self._in_prepass)
        self._ledger, self._row = ledger, ledger.add_layer()
        self._places = functools.lru_cache(8)(site.places)
        self._random = random.Random(self.layer.name)
        self._known: Table | None = None
        self._dispatched = 0
        self._sample: tuple[Tensor, Tensor] | None = None

    @property
    def _in_prepass(self) -> bool:
        return self.balancer.prepass is not None

    @property
    def step_mass(self) -> Tensor:
        self._table()
        return self._step_mass

    def _table(self) -> Table:
        bias = self.balancer.bias
        table = self._ledger.table(self.layer.num_experts, bias.device)
        if table is not self._known:  # Only now is the model on its device, with its checkpoint loaded.
            self._known, self._first_bias = table, bias.clone()
            self._step_mass = table.flat.new_zeros(len(bias) if self.layer.scope == "exact_global" else 0)
            self._biases, self._counts = [self._first_bias], list[Tensor]()  # of the last steps
        return table

    def _post(self, update: Callable[..., None], *tensors: Tensor, **settings: Hashable) -> None:
        self._ledger.post(update, self._table(), self._row, *tensors, **settings)

    def begin_interval(self, step: int) -> None:
        self._random.seed(f"{self.layer.name} {step}")  # So that a resumed run samples what it would have.

    def history(self) -> list[list[Tensor]]:
        """What the next step is compared with, apart from the bias as it is now."""
        self._table()
        return [[tensor.cpu().clone() for tensor in kind] for kind in (self._biases[-2:-1], self._counts[-1:])]

    def recall(self, history: list[list[Tensor]]) -> None:
        device = self._table().flat.device
        biases, self._counts = ([tensor.to(device) for tensor in kind] for kind in history)
        self._biases = [*biases, self._first_bias]

    def close(self) -> None:
        self.balancer.observer = None
        self.stopwatch.close()

    def requested(self, microbatch: Microbatch, scores: Tensor, weights: Tensor, earlier: Tensor) -> None:
        experts, scores = microbatch.experts, scores.detach()
        scope = narrowest_equal(self.layer.scope, microbatch.groups, microbatches=2)  # type: ignore[arg-type]
        if scope != "local":  # The other ranks' part has to be fetched now, in the loss's own reduction.
            masked = scores.where(experts[:, :1] >= 0, 0)
            if scope == "exact_global":
                self.step_mass.add_(masked.sum(0))
            else:
                counts, mass = microbatch.pooled(self.layer.scope, masked, masked.sum(0))  # type: ignore[arg-type]
                self._post(updates.add_batches, counts + earlier if scope == "online_global" else counts, mass)
        routes = scores, experts, weights.detach(), microbatch.requested
        self._post(updates.add_requests, *routes, batches=scope == "local")

    def admitted(
        self, routes: RequestedRoutes, lost: Tensor | None, shape: torch.Size, counts: tuple[Tensor, Tensor] | None
    ) -> None:
        if self.balancer.training and routes.weights.requires_grad:
            experts, weights = routes.experts, routes.weights.detach()
            routes.weights.register_hook(lambda _: self.count_admission(experts, weights, lost, shape, counts))

    def count_admission(
        self,
        experts: Tensor,
        weights: Tensor,
        lost: Tensor | None,
        shape: torch.Size,
        counts: tuple[Tensor, Tensor] | None,
    ) -> None:
        size, places = self.layer.num_experts, self._places(shape)
        self._post(updates.add_places, places, experts)
        if lost is not None:
            self._post(updates.add_drops, places, experts, weights, lost)
        if counts is None:  # Megatron's dispatchers do not show theirs.
            own = count_routes(experts, size)
            both = torch.stack([own, own if lost is None else count_routes(experts.masked_fill(lost, -1), size)])
            both = gathered(summed(both, self.site.width_group)[None], self.site.expert_group)
            counts = both[:, 0], both[:, 1]
        self._dispatched += 1
        if self._random.randrange(self._dispatched) == 0:  # Each of the interval's dispatches is equally likely.
            self._sample = counts
        self._post(updates.add_dispatches, *counts, capacity=self.layer.rows)

    def ended(self, report: LayerReport, mass: Tensor) -> None:
        self._table()
        if len(mass):
            self._post(updates.add_batches, report.requested[None], mass[None])
            self._step_mass.zero_()
        for term, loss in report.losses.items():
            self._post(updates.add_losses, loss, term=TERMS.index(term), coefficient=report.coefficients[term])
        self._counts = [*self._counts[-1:], report.requested]
        if len(self._counts) == 2:
            self._post(updates.add_swings, *self._counts)
        if self.balancer.control.moves:
            self._biases = [*self._biases[-2:], self.balancer.bias.clone()]
            if len(self._biases) == 3:
                self._post(updates.add_moves, *self._biases)

    @torch.no_grad()
    def drain(self, part: Tensor, into: dict[str, Tensor], holder: int, leads: bool) -> None:
        """Copy the settled interval to a zeroed `part`, whose `reduced_shapes` are `into`. One holder `leads`."""
        table, site, bias = self._table(), self.site, self.balancer.bias.clone()
        part[: table.flat.shape[1]] = table.flat[self._row]
        source = group_rank(site.expert_group)
        torch.sum(into["requested"].view(self.layer.ranks, -1), 1, out=into["traffic"][source])
        torch.sum(into["dropped"], 0, out=into["dropped_by_source"][source])
        into["extremes"][holder] = table.extremes[self._row]
        if times := self.stopwatch.read():
            first = 0 if site.expert_group is None else dist.get_global_rank(site.expert_group, 0)
            into["times"][holder] = torch.tensor([1 + (holder if site.expert_group is None else first), *times])
        if leads:
            into["bias"].copy_(torch.stack([self._first_bias, bias]))
            into["widths"].copy_(torch.tensor(site.widths, dtype=torch.float64))
            if len(into["sample"]) and self._sample is not None:
                into["sample"].copy_(torch.stack(self._sample))
        self._first_bias, self._sample, self._dispatched = bias, None, 0
