"""A token goes once to each rank that keeps any of its routes: any backend, any number of nodes, one host wait.

Across nodes there are two all-to-alls. The first takes a token to one rank of each node that it needs, and the second
from there to the ranks of that node. Results are summed on the way back, so they too cross once for each node.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.dispatch.admission import KeptRoutes
from moe_plugin.dispatch.destinations import distinct_ranks, local_slots, relay_table
from moe_plugin.dispatch.exchange import ExchangeTransfer, Rows
from moe_plugin.dispatch.protocol import DispatchSetup, Transfer, Work
from moe_plugin.groups import gathered
from moe_plugin_kernels import library, sort_slots


class AllToAllDispatcher:
    def __init__(self, setup: DispatchSetup) -> None:
        self.setup = setup

    def start(self, x: Tensor, kept: KeptRoutes) -> Transfer:
        return ExchangeTransfer(_AllToAll(self.setup, kept), x, kept.weights, after_host_wait=True)


class _Hop:
    """One all-to-all, in which each row goes to its `destinations [S,J]`. The sizes are rows for each rank."""

    def __init__(self, setup: DispatchSetup, destinations: Tensor, sent: list[int], received: list[int]) -> None:
        self.setup, self.sent, self.received = setup, sent, received
        self.order = sort_slots(destinations, setup.ranks, sum(sent), backend=setup.backend)

    def send(self, *tensors: Tensor) -> Rows:
        packed = [library.gather_rows(tensor, self.order.tensors, self.setup.backend) for tensor in tensors]
        # The rows come first in `tensors`, and must be the last thing queued.
        return tuple([self._all_to_all(rows, self.sent, self.received) for rows in packed[::-1]][::-1])

    def fetch(self, *tensors: Tensor, addend: Tensor | None = None) -> Rows:
        back = [self._all_to_all(rows, self.received, self.sent) for rows in tensors]
        return tuple(library.sum_rows(rows, addend, self.order.tensors, self.setup.backend) for rows in back)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows, received, sent, group=self.setup.group)
        return out


class _AllToAll:
    def __init__(self, setup: DispatchSetup, kept: KeptRoutes) -> None:
        self.setup, self.experts = setup, kept.experts
        self.hops: list[_Hop] = []
        owners, me = kept.experts // setup.local_experts, setup.rank  # Rounding down keeps -1.
        self.destinations, to_owners = distinct_ranks(owners, setup.ranks)
        if setup.relays:
            self.relays = relays = relay_table(setup.nodes, owners.device)
            self.destinations, to_relays = distinct_ranks(relays[me][owners].masked_fill(owners < 0, -1), setup.ranks)
            first, direct = gathered(torch.stack([to_relays, to_owners])[None], setup.group).unbind(1)
            traffic = [first, torch.zeros_like(direct).scatter_add_(0, relays, direct)]
        else:
            traffic = [gathered(to_owners[None], setup.group)]
        # Each hop's traffic is [sender,receiver]. These sizes must not be read before the transfer's host wait.
        sizes = [side for rows in traffic for side in (rows[me], rows[:, me])]
        sizes.append(kept.kept.unflatten(1, (setup.ranks, -1))[:, me].sum(0))
        self.sizes = torch.cat(sizes).to("cpu", non_blocking=not torch.compiler.is_compiling())

    def depart(self, x: Tensor, weights: Tensor) -> Rows:
        # The experts' numbers share the weights' message. They are exact in fp32.
        return self._add_hop(self.destinations).send(x, torch.cat([weights, self.experts.to(weights.dtype)], 1))

    def arrive(self, x: Tensor, routes: Tensor) -> Work:
        setup = self.setup
        if setup.relays:
            owners = routes[:, setup.top_k :].long() // setup.local_experts
            on_node = (self.relays[setup.rank][owners] == setup.rank) & (owners >= 0)
            x, routes = self._add_hop(distinct_ranks(owners.where(on_node, -1), setup.ranks)[0]).send(x, routes)
        counts = self.sizes[-setup.local_experts :]
        slots = local_slots(routes[:, setup.top_k :].int(), setup, *_sizes(counts.sum(0, keepdim=True)))
        return Work(x, routes[:, : setup.top_k].contiguous(), slots, counts)

    def send(self, *tokens: Tensor) -> Rows:
        for hop in self.hops:
            tokens = hop.send(*tokens)
        return tokens

    def fetch(self, *received: Tensor, addend: Tensor | None = None) -> Rows:
        for hop in self.hops[::-1]:
            dense = [tensor.contiguous() for tensor in received]
            received = hop.fetch(*dense, addend=addend if hop is self.hops[0] else None)
        return received

    def fetch_onto(self, received: Tensor, addend: Tensor) -> Rows:
        return self.fetch(received, addend=addend)

    def _add_hop(self, destinations: Tensor) -> _Hop:
        ranks = self.setup.ranks
        sizes = _sizes(self.sizes[2 * ranks * len(self.hops) :][: 2 * ranks])
        self.hops.append(_Hop(self.setup, destinations, sizes[:ranks], sizes[ranks:]))
        return self.hops[-1]


def _sizes(counts: Tensor) -> list[int]:
    sizes = counts.tolist()
    for size in sizes:
        torch._check(size >= 0)  # A compiler cannot know.
    return sizes
