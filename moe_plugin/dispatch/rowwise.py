"""Each token moves straight to the ranks that keep its routes through peer memory, after Olmo's rowwise dispatch.

Every rank knows how many tokens each rank sends to each, so it can work out where a row lies without asking the host.
Owners pull their rows into ordinary tensors, so peer memory holds nothing that backward needs, and any number of
microbatches can be in flight.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_plugin.compat import group_named
from moe_plugin.dispatch.admission import KeptRoutes, common_tokens, places_in_split
from moe_plugin.dispatch.destinations import distinct_ranks, local_slots
from moe_plugin.dispatch.exchange import ExchangeTransfer, Rows
from moe_plugin.dispatch.peer_memory import ALIGNMENT, PeerMemory
from moe_plugin.dispatch.protocol import DispatchSetup, Transfer, Work
from moe_plugin.groups import gathered
from moe_plugin_kernels import pull_rows, sort_slots
from moe_plugin_kernels.tracing import operator

ROWS, WEIGHTS, EXPERTS, SEND_ORDER = range(4)  # the regions of a rank's peer memory


class RowwiseDispatcher:
    def __init__(self, setup: DispatchSetup) -> None:
        self.setup = setup

    def start(self, x: Tensor, kept: KeptRoutes) -> Transfer:
        return ExchangeTransfer(_Rowwise(self.setup, x, kept), x, kept.weights)


def scratch_regions(setup: DispatchSetup, tokens: int, row_bytes: int, weight_bytes: int) -> list[int]:
    """The byte offset of each region in a rank's peer memory, and then its size."""
    rows, top_k = max(tokens, setup.received_rows(tokens)), setup.top_k
    sizes = (rows * row_bytes, rows * top_k * weight_bytes, tokens * top_k * 4, tokens * min(top_k, setup.ranks) * 4)
    return [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]


class _Rowwise:
    def __init__(self, setup: DispatchSetup, x: Tensor, kept: KeptRoutes) -> None:
        assert setup.group is not None
        self.setup, me = setup, setup.rank
        tokens = common_tokens(kept.tokens, len(x), setup.max_tokens)
        self.sorted_rows = setup.reserved_rows(tokens)
        regions = scratch_regions(setup, tokens, x.shape[1] * x.element_size(), kept.weights.element_size())
        self.scratch = setup.group.group_name, regions, setup.backend
        if not torch.compiler.is_compiling():
            PeerMemory.of(setup.group, x.device, regions[-1])  # Allocate on the caller's stream, not the side stream.
        owners, sent = distinct_ranks(kept.experts // setup.local_experts, setup.ranks)
        traffic = gathered(sent[None], setup.group)  # [sources,owners]

        # As a source: where each token lies at each of its owners, which keep rows by source, then token.
        outgoing = sort_slots(owners, setup.ranks, backend=setup.backend)
        row = traffic[:me].sum(0)[owners] + places_in_split(owners, outgoing)
        self.owner, self.owner_row = owners.clamp(min=0), row.masked_fill(owners < 0, -1).int()
        # Experts are counted from 1, since a spare row is read as zeros.
        self.routes = [(kept.experts + 1).int(), outgoing.order[:, None] // owners.shape[1]]

        # As an owner: for each reserved row [S,1], its source and its place in that source's send order.
        ends = traffic[:, me].cumsum(0)
        rows = torch.arange(setup.received_rows(tokens), device=x.device)[:, None]
        source = torch.searchsorted(ends, rows, right=True).clamp(max=setup.ranks - 1)
        shift = traffic[:, :me].sum(1) - (ends - traffic[:, me])
        self.source, self.place = source.int(), (rows + shift[source]).masked_fill(rows >= ends[-1], -1).int()

    def depart(self, x: Tensor, weights: Tensor) -> Rows:
        return tuple(_rowwise_send([x, weights, *self.routes], self.source, self.place, *self.scratch))

    def arrive(self, x: Tensor, weights: Tensor, experts: Tensor, token: Tensor) -> Work:
        self.token, self.routes = token, []
        return Work(x, weights, local_slots(experts - 1, self.setup, self.sorted_rows))

    def send(self, *tokens: Tensor) -> Rows:
        return tuple(_rowwise_send(list(tokens), self.source, self.token, *self.scratch))

    def fetch(self, *received: Tensor) -> Rows:
        return tuple(_rowwise_fetch(list(received), None, self.owner, self.owner_row, *self.scratch))

    def fetch_onto(self, received: Tensor, addend: Tensor) -> Rows:
        return tuple(_rowwise_fetch([received], addend, self.owner, self.owner_row, *self.scratch))


def _pulled(tensors: list[Tensor], rank: Tensor, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(rank.shape[0], tensor.shape[1]) for tensor in tensors]


@operator(_pulled, stateful=True)
def _rowwise_send(
    tensors: list[Tensor], source: Tensor, index: Tensor, group: str, regions: list[int], backend: str
) -> list[Tensor]:
    """`tensors` fill the regions in order. `index [S,1]` holds a token of each row's `source`.

    If they include the send order, `index` holds places in that, and the last result is the tokens at those places.
    """
    pull, results = _publish(tensors, group, regions, backend), []
    if len(tensors) > SEND_ORDER:
        index = pull(SEND_ORDER, source, index).masked_fill(index < 0, -1)
        results.append(index)
    results += [pull(region, source, index) for region in (EXPERTS, WEIGHTS, ROWS) if region < len(tensors)]
    return results[::-1]


@operator(lambda received, addend, owner, *_: _pulled(received, owner), stateful=True)
def _rowwise_fetch(
    received: list[Tensor],
    addend: Tensor | None,
    owner: Tensor,
    row: Tensor,
    group: str,
    regions: list[int],
    backend: str,
) -> list[Tensor]:
    pull = _publish(received, group, regions, backend)
    return [pull(region, owner, row, addend) for region in range(len(received))]


def _publish(tensors: list[Tensor], group: str, regions: list[int], backend: Any) -> Callable[..., Tensor]:
    """Put `tensors` into their regions. Returns `pull(region, rank, row)`, which reads all ranks'."""
    memory = PeerMemory.of(group_named(group), tensors[0].device, regions[-1])
    memory.publish(tensors, regions[: len(tensors)])

    def pull(region: int, rank: Tensor, row: Tensor, addend: Tensor | None = None) -> Tensor:
        width, dtype = tensors[region].shape[1], tensors[region].dtype
        return pull_rows(
            memory.peers, rank, row, start=regions[region], width=width, dtype=dtype, backend=backend, addend=addend
        )

    return pull
