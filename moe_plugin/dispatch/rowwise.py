"""Each kept row moves straight to its place at the owner through peer memory, after Olmo's rowwise dispatch.

Every rank knows the whole keep matrix, so it can work out where each row lies without asking the host. Owners pull
their rows into ordinary tensors, so peer memory holds nothing that backward needs, and any number of microbatches can
be in flight.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from moe_plugin.dispatch.admission import KeptRoutes, common_tokens, places_in_split
from moe_plugin.dispatch.exchange import ExchangeTransfer, Rows
from moe_plugin.dispatch.peer_memory import ALIGNMENT, PeerMemory
from moe_plugin.dispatch.protocol import DispatchSetup, Transfer
from moe_plugin_kernels import SlotOrder, pull_rows, sort_slots
from moe_plugin_kernels.tracing import operator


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
        self.setup = setup
        tokens = common_tokens(kept.tokens, len(x), setup.max_tokens)
        regions = scratch_regions(setup, tokens, x.shape[1] * x.element_size(), kept.weights.element_size())
        self.scratch = setup.group.group_name, regions, setup.backend
        if not torch.compiler.is_compiling():
            PeerMemory.of(setup.group, x.device, regions[-1])  # Allocate on the caller's stream, not the side stream.

        # As a source: where each of this rank's routes [T,K] lies at its owner.
        outgoing = sort_slots(kept.experts, setup.num_experts, backend=setup.backend)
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
        slot = self.source_slot
        order, index = (self.send_order, self.source_place) if slot is None else (None, slot)
        rows = _rowwise_send(list(tokens), order, self.source, index, self.setup.top_k, *self.scratch)
        if slot is None:
            self.source_slot = rows[-1]
        return tuple(rows[: len(tokens)])

    def fetch(self, *received: Tensor) -> Rows:
        return tuple(_rowwise_fetch(list(received), self.owner, self.owner_row, *self.scratch))


def _sent(tokens: list[Tensor], order: Tensor | None, source: Tensor, *_: Any) -> list[Tensor]:
    rows = [
        tensor.new_empty(source.shape[0], width) for tensor, width in zip(tokens, (tokens[0].shape[1], 1), strict=False)
    ]
    return rows if order is None else [*rows, torch.empty_like(source)]


@operator(_sent, stateful=True)
def _rowwise_send(
    tokens: list[Tensor],
    order: Tensor | None,
    source: Tensor,
    index: Tensor,
    top_k: int,
    group: str,
    regions: list[int],
    backend: str,
) -> list[Tensor]:
    """`index [S,1]` holds slots of each row's `source` or, given the send `order`, places in that.

    The slots that the places stand for are then the last result.
    """
    published = dict(enumerate(tokens)) | ({} if order is None else {2: order})
    with _published(published, group, regions, backend) as pull:
        slot = index if order is None else pull(2, source, index, 1).masked_fill(index < 0, -1)
        rows = [pull(0, source, slot // top_k, tokens[0].shape[1])]  # Rounding down keeps -1.
        rows += [pull(1, source, slot, 1) for _ in tokens[1:]]
    return rows if order is None else [*rows, slot]


def _fetched(received: list[Tensor], owner: Tensor, *_: Any) -> list[Tensor]:
    y, *weights = received
    return [y.new_empty(owner.shape[0], y.shape[1]), *(column.new_empty(owner.shape) for column in weights)]


@operator(_fetched, stateful=True)
def _rowwise_fetch(
    received: list[Tensor], owner: Tensor, row: Tensor, group: str, regions: list[int], backend: str
) -> list[Tensor]:
    with _published(dict(enumerate(received)), group, regions, backend) as pull:
        sums = pull(0, owner, row, received[0].shape[1])
        return [sums, *(pull(1, owner.reshape(-1, 1), row.reshape(-1, 1), 1).view(owner.shape) for _ in received[1:])]


@contextlib.contextmanager
def _published(
    tensors: dict[int, Tensor], group: Any, regions: list[int], backend: Any
) -> Iterator[Callable[..., Tensor]]:
    """Put `tensors` into their regions. Yields `pull(region, rank, row, width)`, which reads all ranks'."""
    memory = PeerMemory.of(_resolve_process_group(group), tensors[0].device, regions[-1])
    with memory.published(list(tensors.values()), [regions[region] for region in tensors]) as peers:
        yield lambda region, rank, row, width: pull_rows(
            peers, rank, row, start=regions[region], width=width, dtype=tensors[region].dtype, backend=backend
        )
