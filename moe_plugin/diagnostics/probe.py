"""One layer's counters on one rank. They advance in backward, and nothing here waits for the device."""

import functools
import random

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.balance import Microbatch, relative_load
from moe_plugin.diagnostics.batch import alignment, concentration, decisiveness
from moe_plugin.diagnostics.counters import local_shapes, total_size, views
from moe_plugin.diagnostics.names import EXTREMES, TERMS
from moe_plugin.diagnostics.site import Site
from moe_plugin.diagnostics.stopwatch import Stopwatch
from moe_plugin.errors import ConfigError
from moe_plugin.groups import gathered, group_rank, summed
from moe_plugin.router import RequestedRoutes
from moe_plugin.routing import count_routes
from moe_plugin.step import LayerReport

# Small histograms queue up and are turned into metrics together, which saves dozens of launches a microbatch.
QUEUED_NUMBERS = 2**17


class Probe:
    """The `Observer` of a site's balancer."""

    def __init__(self, site: Site) -> None:
        self.site, self.layer, self.balancer = site, site.layer, site.balancer
        if self.balancer.observer is not None:
            raise ConfigError(f"Layer {self.layer.name!r} already has a monitor; close that one, or use it alone.")
        self.balancer.observer = self
        self.stopwatch = Stopwatch(site.module, site.shared, lambda: site.module.training and not self._in_prepass)
        self._places = functools.lru_cache(8)(site.places)
        self._random = random.Random(self.layer.name)
        self._flat: Tensor | None = None
        self._batches: list[Tensor] = []  # [2,batches,N]: counts and mass
        self._dispatches: list[Tensor] = []  # [2,N]: requested and kept
        self._queued = self._dispatched = 0
        self._sample: tuple[Tensor, Tensor] | None = None
        self._last_load: Tensor | None = None

    @property
    def _in_prepass(self) -> bool:
        return self.balancer.prepass is not None

    @property
    def sums(self) -> dict[str, Tensor]:
        self._allocate()
        return self._sums

    @property
    def step_mass(self) -> Tensor:
        self._allocate()
        return self._step_mass

    def _allocate(self) -> None:
        # On first use, since a model may be watched before it has moved to its device or loaded its checkpoint.
        bias = self.balancer.bias
        if self._flat is None or self._flat.device != bias.device:
            shapes = local_shapes(self.layer)
            self._flat = bias.new_zeros(total_size(shapes), dtype=torch.float64)
            self._sums = views(self._flat, shapes)
            self._extremes = self._flat.new_full((len(EXTREMES),), -torch.inf)  # The centred product is negated.
            self._step_mass = self._flat.new_zeros(len(bias) if self.layer.scope == "exact_global" else 0)
            self._first_bias = self._last_bias = bias.clone()
            self._last_move = torch.zeros_like(bias)

    def close(self) -> None:
        self.balancer.observer = None
        self.stopwatch.close()

    def requested(self, microbatch: Microbatch, scores: Tensor, weights: Tensor, earlier: Tensor) -> None:
        sums, experts, scope = self.sums, microbatch.experts, self.layer.scope
        valid = experts[:, :1] >= 0
        scores = scores.where(valid, 0)
        mass, sharpness = scores.sum(0), decisiveness(scores, experts)
        # A score that is not finite reaches the margin, whether it was selected or not.
        columns = [valid, sharpness, weights.square().sum(1, keepdim=True), ~sharpness[:, :1].isfinite()]
        sums["tokens"] += torch.cat(columns, 1).where(valid, 0).sum(0)
        sums["requested"] += microbatch.requested
        sums["mass"] += mass
        if scope == "exact_global":
            self._step_mass += mass
            return
        batches = microbatch.pooled(scope, scores, mass)  # type: ignore[arg-type]
        if scope == "online_global":
            batches[0] += earlier
        self._queue(self._batches, batches)

    def admitted(
        self, routes: RequestedRoutes, lost: Tensor | None, shape: torch.Size, counts: tuple[Tensor, Tensor] | None
    ) -> None:
        if self.balancer.training and routes.weights.requires_grad:
            experts, weights = routes.experts, routes.weights.detach()
            routes.weights.register_hook(lambda _: self.count_admission(experts, weights, lost, shape, counts))

    @torch.no_grad()
    def count_admission(
        self,
        experts: Tensor,
        weights: Tensor,
        lost: Tensor | None,
        shape: torch.Size,
        counts: tuple[Tensor, Tensor] | None,
    ) -> None:
        sums, size, places = self.sums, self.layer.num_experts, self._places(shape)
        sums["places"][0].index_add_(0, places, (experts >= 0).sum(1, dtype=torch.float64))
        dropped = None
        if lost is not None:
            dropped, losses = count_routes(experts.where(lost, -1), size), lost.sum(1, dtype=torch.float64)
            sums["dropped"] += dropped
            sums["places"][1].index_add_(0, places, losses)
            columns = [losses > 0, losses == experts.shape[1], (weights * lost).sum(1), weights.sum(1)]
            sums["lost"] += torch.stack(columns).sum(1)
        if counts is None:  # Megatron's dispatchers do not show theirs.
            own = count_routes(experts, size)
            both = torch.stack([own, own if dropped is None else own - dropped])
            both = gathered(summed(both, self.site.width_group)[None], self.site.expert_group)
            counts = both[:, 0], both[:, 1]
        self._dispatched += 1
        if self._random.randrange(self._dispatched) == 0:  # Each of the interval's dispatches is equally likely.
            self._sample = counts
        self._queue(self._dispatches, torch.stack(counts).sum(1))

    def ended(self, report: LayerReport, mass: Tensor) -> None:
        sums = self.sums
        if len(mass):
            self._queue(self._batches, torch.stack([report.requested.double(), mass])[:, None])
            self._step_mass.zero_()
        for term, loss in report.losses.items():
            sums["terms"][:, TERMS.index(term)] += torch.stack([loss**0, loss, loss * report.coefficients[term]])
        load = relative_load(report.requested, torch.float64)
        load = load - load.mean()
        if self._last_load is not None:
            product = (load * self._last_load).mean()
            sums["swing"] += torch.stack([product**0, product])
        self._last_load = load
        if self.balancer.control.moves:
            bias = self.balancer.bias.clone()
            move = (bias - self._last_bias).sign()
            turn = move * self._last_move
            sums["moves"] += torch.stack([turn != 0, turn < 0]).sum(1)
            self._last_bias, self._last_move = bias, move

    def _queue(self, queue: list[Tensor], histograms: Tensor) -> None:
        queue.append(histograms)
        self._queued += histograms.numel()
        if self._queued >= QUEUED_NUMBERS:
            self._fold()

    def _fold(self) -> None:
        if self._batches:
            counts, mass = torch.cat(self._batches, 1)
            values = alignment(counts, mass)
            extremes = torch.stack([values[:, 0], -values[:, 1]], 1)
            self._add("batches", mass.sum(1) != 0, values, extremes, self._extremes[:2])
        if self._dispatches:
            by_expert = torch.stack(self._dispatches)  # [dispatches,2,N]
            by_rank = by_expert.unflatten(2, (self.layer.ranks, -1)).sum(3)
            experts, ranks = concentration(by_expert), concentration(by_rank)
            imbalances = torch.cat([experts[..., 0], ranks[..., 0]], 1)
            use = by_rank[:, 1].double() / (self.layer.rows or torch.nan)
            values = torch.cat([imbalances, experts[:, 1, 1:], use.mean(1, keepdim=True)], 1)
            extremes = torch.cat([imbalances, use.amax(1, keepdim=True)], 1)
            self._add("dispatches", by_expert[:, 0].any(1), values, extremes, self._extremes[2:])
        self._batches.clear()
        self._dispatches.clear()
        self._queued = 0

    def _add(self, name: str, real: Tensor, values: Tensor, extremes: Tensor, worst: Tensor) -> None:
        """Rows that are not `real` hold only padding, and count for nothing."""
        real = real[:, None]
        self.sums[name] += torch.cat([real, values], 1).where(real, 0).sum(0)
        torch.maximum(worst, torch.cat([extremes.where(real, -torch.inf), worst[None]]).amax(0), out=worst)

    @torch.no_grad()
    def drain(self, into: dict[str, Tensor], holder: int, leads: bool) -> None:
        """Move the interval into this rank's zeroed `reduced_shapes`. One of the layer's holders `leads`."""
        sums, site, bias = self.sums, self.site, self.balancer.bias
        self._fold()
        for name, counter in sums.items():
            into[name].copy_(counter)
        source = group_rank(site.expert_group)
        into["traffic"][source] = sums["requested"].view(self.layer.ranks, -1).sum(1)
        into["dropped_by_source"][source] = sums["dropped"].sum()
        into["extremes"][holder] = self._extremes
        if times := self.stopwatch.read():
            first = 0 if site.expert_group is None else dist.get_global_rank(site.expert_group, 0)
            into["times"][holder] = torch.tensor([1 + (holder if site.expert_group is None else first), *times])
        if leads:
            into["bias"].copy_(torch.stack([self._first_bias, bias]))
            into["widths"].copy_(torch.tensor(site.widths, dtype=torch.float64))
            if len(into["sample"]) and self._sample is not None:
                into["sample"].copy_(torch.stack(self._sample))
        assert self._flat is not None
        self._flat.zero_()
        self._extremes.fill_(-torch.inf)
        self._first_bias, self._sample, self._dispatched = bias.clone(), None, 0
