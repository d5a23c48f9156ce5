"""Each kept row moves straight to its place at the owner through peer memory, after Olmo's rowwise dispatch.

Every rank knows the whole keep matrix, so it can work out where each row lies without asking the host. Owners pull
their rows into ordinary tensors, so peer memory holds nothing that backward needs, and any number of microbatches can
be in flight.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.admission import KeptRoutes, common_tokens, places_in_split
from moe_plugin.dispatch.exchange import ExchangeTransfer, Rows
from moe_plugin.dispatch.peer_memory import ALIGNMENT, PeerMemory
from moe_plugin.dispatch.protocol import DispatchSetup, Transfer
from moe_plugin_kernels import Peers, SlotOrder, pull_rows, sort_slots


class RowwiseDispatcher:
    def __init__(self, setup: DispatchSetup) -> None:
        self.setup = setup

    def start(self, x: Tensor, kept: KeptRoutes) -> Transfer:
        return ExchangeTransfer(_Rowwise(self.setup, x, kept), x, kept.weights)


def first_rows(kept: Tensor) -> Tensor:
    """The row at which each split of `kept [sources,N]` begins at its owner: by local expert, then source."""
    sources, experts = kept.shape
    queues = kept.T.reshape(sources, -1)
    return (queues.cumsum(1) - queues).view(experts, sources).T


def scratch_regions(setup: DispatchSetup, tokens: int, row_bytes: int, weight_bytes: int) -> list[int]:
    """Byte offsets of the rows, the weights and the send order in a rank's peer memory, and then its size."""
    rows, routes = setup.reserved_rows(tokens), tokens * setup.top_k
    sizes = (max(tokens, rows) * row_bytes, max(routes, rows) * weight_bytes, routes * 4)
    return [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]


class _Rowwise:
    def __init__(self, setup: DispatchSetup, x: Tensor, kept: KeptRoutes) -> None:
        assert setup.group is not None
        self.setup, self.group = setup, setup.group
        tokens = common_tokens(kept.tokens, len(x), setup.max_tokens)
        *self.starts, self.size = scratch_regions(setup, tokens, x.shape[1] * x.itemsize, kept.weights.itemsize)
        PeerMemory.of(self.group, x.device, self.size)  # Allocate on the caller's stream, not on the side stream.

        # As a source: where each of this rank's routes [T,K] lies at its owner.
        outgoing = sort_slots(kept.experts, setup.num_experts)
        row = first_rows(kept.kept)[setup.rank][kept.experts] + places_in_split(kept.experts, outgoing)
        self.send_order = outgoing.order
        self.owner = (kept.experts // setup.local_experts).clamp(min=0).int()
        self.owner_row = row.masked_fill(kept.experts < 0, -1).int()

        # As an owner: for each reserved row [S,1], its source and its place in that source's send order.
        local = slice(setup.rank * setup.local_experts, (setup.rank + 1) * setup.local_experts)
        counts = kept.kept[:, local].T.flatten()
        first_places = (kept.kept.cumsum(1) - kept.kept)[:, local].T.flatten()
        ends = counts.cumsum(0)
        rows = torch.arange(setup.reserved_rows(tokens), device=x.device)[:, None]
        split, spare = torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1), rows >= ends[-1]
        self.source = (split % setup.ranks).int()
        self.source_place = (rows + (first_places - (ends - counts))[split]).masked_fill(spare, -1).int()
        self.source_slot: Tensor | None = None  # The first send looks it up in the source's send order.
        offsets = F.pad(ends[setup.ranks - 1 :: setup.ranks], (1, 0))
        self.slots = SlotOrder(rows.flatten().int(), rows.masked_fill(spare, -1).int(), offsets.int())

    def send(self, *tokens: Tensor) -> Rows:
        tensors, starts = list(tokens), self.starts[: len(tokens)]
        if self.source_slot is None:
            tensors, starts = [*tensors, self.send_order], [*starts, self.starts[2]]
        with PeerMemory.of(self.group, tokens[0].device, self.size).published(tensors, starts) as peers:
            if self.source_slot is None:
                slot = self._pull(peers, 2, self.source, self.source_place, 1, torch.int32)
                self.source_slot = slot.masked_fill(self.source_place < 0, -1)
            x, token = tokens[0], self.source_slot // self.setup.top_k  # Rounding down keeps -1.
            rows = self._pull(peers, 0, self.source, token, x.shape[1], x.dtype)
            return rows, *(self._pull(peers, 1, self.source, self.source_slot, 1, w.dtype) for w in tokens[1:])

    def fetch(self, *received: Tensor) -> Rows:
        y, owner, row = received[0], self.owner.view(-1, 1), self.owner_row.view(-1, 1)
        with PeerMemory.of(self.group, y.device, self.size).published(received, self.starts[: len(received)]) as peers:
            sums = self._pull(peers, 0, self.owner, self.owner_row, y.shape[1], y.dtype)
            return sums, *(self._pull(peers, 1, owner, row, 1, w.dtype).view_as(self.owner) for w in received[1:])

    def _pull(self, peers: Peers, region: int, rank: Tensor, row: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        return pull_rows(
            peers, rank, row, start=self.starts[region], width=width, dtype=dtype, backend=self.setup.backend
        )
