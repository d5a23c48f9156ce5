"""Queues one layer's routes on this rank for the monitor. It runs in backward, and never waits for the device."""

import functools
import random
from collections.abc import Callable, Hashable

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.balancing import balancer
from moe_plugin.balancing.calls import Admitted
from moe_plugin.balancing.report import LayerReport
from moe_plugin.balancing.scopes import Microbatch, Scopes, narrowest_equal
from moe_plugin.config import Scope
from moe_plugin.diagnostics import updates
from moe_plugin.diagnostics.names import TERMS
from moe_plugin.diagnostics.queue import Table, UpdateQueue
from moe_plugin.diagnostics.stopwatch import Stopwatch
from moe_plugin.diagnostics.watched import WatchedLayer
from moe_plugin.errors import ConfigError
from moe_plugin.groups import gathered, group_rank, summed
from moe_plugin_kernels import count_slots


class LayerObserver:
    """Attaches itself to a watched layer's balancer as its `Observer`."""

    def __init__(self, watched: WatchedLayer, queue: UpdateQueue) -> None:
        self.watched, self.layer, self.balancer = watched, watched.layer, watched.balancer
        if self.balancer.observer is not None:
            raise ConfigError(f"Layer {self.layer.name!r} already has a monitor; close that one, or use it alone.")
        self.balancer.observer = self
        self.stopwatch = Stopwatch(
            watched.module, watched.shared, lambda: watched.module.training and not self._in_prepass
        )
        self._queue, self._row = queue, queue.add_layer()
        self._position_bins = functools.lru_cache(8)(watched.position_bins)
        self._random = random.Random(self.layer.name)
        self._current_table: Table | None = None
        self._dispatched = 0
        self._sample: tuple[Tensor, Tensor] | None = None

    @property
    def _in_prepass(self) -> bool:
        return self.balancer.phase is balancer.Phase.PREPASS

    @property
    def _scope(self) -> Scope:
        return next((loss.scope for loss in self.balancer.options.balance.losses), "local")

    def _table(self) -> Table:
        bias = self.balancer.bias
        table = self._queue.table(self.layer.num_experts, bias.device)
        if table is not self._current_table:  # By now the model is on its device, and its checkpoint is loaded.
            balancer.require_warm_up(bias)
            self._current_table, self._first_bias = table, bias.clone()
            self._captured_sample = table.flat.new_zeros(2, self.layer.ranks, len(bias))
            self._biases, self._counts = [self._first_bias], list[Tensor]()  # of the last steps
        return table

    def _post(self, update: Callable[..., None], *tensors: Tensor, **settings: Hashable) -> None:
        table = self._table()  # A warm-up has to create it, since a capture cannot.
        if not self.balancer.warming_up:
            self._queue.post(update, table, self._row, *tensors, **settings)

    def begin_interval(self, step: int) -> None:
        self._random.seed(f"{self.layer.name} {step}")  # So that a resumed run samples what it would have.

    def history(self) -> list[list[Tensor]]:
        """For a checkpoint: the previous bias and the last step's counts, which the next step is compared with."""
        self._table()
        return [[tensor.cpu().clone() for tensor in kind] for kind in (self._biases[-2:-1], self._counts[-1:])]

    def load_history(self, history: list[list[Tensor]]) -> None:
        device = self._table().flat.device
        biases, self._counts = ([tensor.to(device) for tensor in kind] for kind in history)
        self._biases = [*biases, self._first_bias]

    def close(self) -> None:
        self.balancer.observer = None
        self.stopwatch.close()

    def count(self, scopes: Scopes, admitted: Admitted | None) -> None:
        microbatch, scope = scopes.microbatch, self._scope
        local = narrowest_equal(scope, scopes.groups, microbatches=2) == "local"
        if not local and scope != "exact_global":  # This shares the balance loss's all-reduce.
            batches, size = scopes.batches(scope), self.layer.num_experts
            assert batches.score_sums is not None
            self._post(updates.add_batches, batches.requested.view(-1, size), batches.score_sums.view(-1, size))
        routes = microbatch.scores().detach(), microbatch.experts, microbatch.weights.detach(), microbatch.requested
        self._post(updates.add_requests, *routes, batches=local)
        if admitted is not None:
            self._count_admission(microbatch, admitted)

    def _count_admission(self, microbatch: Microbatch, admitted: Admitted) -> None:
        experts, lost, captured = microbatch.experts, admitted.lost, balancer.capturing(microbatch.experts)
        # A graph must not hold on to an entry of the cache, which may be freed.
        places = (self.watched.position_bins if captured else self._position_bins)(torch.Size(admitted.shape))
        self._post(updates.add_places, places, experts)
        if lost is not None:
            self._post(updates.add_drops, places, experts, microbatch.weights.detach(), lost)
        requested, kept = admitted.requested, admitted.kept
        if requested is None or kept is None:  # Megatron's own dispatcher does not report them.
            own = microbatch.requested
            both = torch.stack([own, own if lost is None else count_slots(experts.masked_fill(lost, -1), len(own))])
            both = summed(both, self.watched.width_group)
            requested, kept = gathered(both[None], self.watched.expert_group).unbind(1)
        held = () if admitted.held is None else (admitted.held,)
        self._post(updates.add_dispatches, requested, kept, *held, capacity=self.layer.rows)
        if self.balancer.warming_up:
            return
        self._dispatched += 1
        if captured:  # Each replay overwrites it, so the sample is the interval's last dispatch.
            self._captured_sample.copy_(torch.stack([requested, kept]))
        elif self._random.randrange(self._dispatched) == 0:  # Each of the interval's dispatches is equally likely.
            self._sample = requested, kept

    def end_step(self, report: LayerReport, score_sums: Tensor) -> None:
        self._table()
        if self._scope == "exact_global":
            self._post(updates.add_batches, report.requested[None], score_sums[None])
        for term, loss in report.losses.items():
            coefficient = report.coefficients[term]
            self._post(updates.add_losses, loss, report.calls, term=TERMS.index(term), coefficient=coefficient)
        self._counts = [*self._counts[-1:], report.requested]
        if len(self._counts) == 2:
            self._post(updates.add_swings, *self._counts)
        if self.balancer.options.bias.moves:
            self._biases = [*self._biases[-2:], self.balancer.bias.clone()]
            if len(self._biases) == 3:
                self._post(updates.add_moves, *self._biases)

    @torch.no_grad()
    def drain(self, part: Tensor, into: dict[str, Tensor], holder: int, leads: bool) -> None:
        """Copy the interval's counters to `part`, this layer's zeroed share of the buffer that all ranks will sum.

        Args:
            into: named views of `part`.
            holder: this rank's number among those that hold the layer.
            leads: whether this rank writes the values that are the same on all of them.
        """
        table, watched, bias = self._table(), self.watched, self.balancer.bias.clone()
        part[: table.flat.shape[1]] = table.flat[self._row]
        source = group_rank(watched.expert_group)
        torch.sum(into["requested"].view(self.layer.ranks, -1), 1, out=into["traffic"][source])
        torch.sum(into["dropped"], 0, out=into["dropped_by_source"][source])
        into["extremes"][holder] = table.extremes[self._row]
        if times := self.stopwatch.read():
            first = 0 if watched.expert_group is None else dist.get_global_rank(watched.expert_group, 0)
            into["times"][holder] = torch.tensor([1 + (holder if watched.expert_group is None else first), *times])
        if leads:
            into["bias"].copy_(torch.stack([self._first_bias, bias]))
            into["widths"].copy_(torch.tensor(watched.widths, dtype=torch.float64))
            if len(into["sample"]):
                into["sample"].copy_(self._captured_sample if self._sample is None else torch.stack(self._sample))
        self._captured_sample.zero_()
        self._first_bias, self._sample, self._dispatched = bias, None, 0
