"""Each kept route's row goes to its owner in one all-to-all: any backend, any number of nodes, one host wait."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.dispatch.admission import KeptRoutes
from moe_plugin.dispatch.exchange import ExchangeTransfer, Rows
from moe_plugin.dispatch.protocol import DispatchSetup, Transfer
from moe_plugin_kernels import SlotOrder, gather_rows, sort_slots, sum_rows


class AllToAllDispatcher:
    def __init__(self, setup: DispatchSetup) -> None:
        self.setup = setup

    def start(self, x: Tensor, kept: KeptRoutes) -> Transfer:
        return ExchangeTransfer(_AllToAll(self.setup, kept), x, kept.weights, after_host_wait=True)


class _AllToAll:
    def __init__(self, setup: DispatchSetup, kept: KeptRoutes) -> None:
        self.setup, self.experts = setup, kept.experts
        by_owner = kept.kept.unflatten(1, (setup.ranks, setup.local_experts))  # [sources,ranks,E]
        self.arriving = by_owner[:, setup.rank].flatten()  # Rows arrive by source, then by expert.
        # Not to be read before the transfer's host wait.
        self.traffic = by_owner.sum(2).to("cpu", non_blocking=not torch.compiler.is_compiling())
        self.outgoing: tuple[SlotOrder, ...] = ()  # The send order for rows (K slots each), and for their weights.

    def _plan(self) -> None:
        setup = self.setup
        self.sent, self.received = self.traffic[setup.rank].tolist(), self.traffic[:, setup.rank].tolist()
        for size in (*self.sent, *self.received):
            torch._check(size >= 0)  # A compiler cannot know.
        rows = sort_slots(self.experts, setup.num_experts, sum(self.sent), backend=setup.backend)
        self.outgoing = rows, replace(rows, position=rows.position.view(-1, 1))
        splits = torch.repeat_interleave(self.arriving, output_size=sum(self.received))
        self.slots = sort_slots(splits[:, None] % setup.local_experts, setup.local_experts, backend=setup.backend)

    def send(self, *tokens: Tensor) -> Rows:
        if not self.outgoing:
            self._plan()
        columns = (tokens[0], *(weights.reshape(-1, 1) for weights in tokens[1:]))
        packed = [gather_rows(t, s, backend=self.setup.backend) for t, s in zip(columns, self.outgoing, strict=False)]
        return tuple(self._all_to_all(rows, self.sent, self.received) for rows in packed)

    def fetch(self, *received: Tensor) -> Rows:
        back = [self._all_to_all(rows, self.received, self.sent) for rows in received]
        y, *weights = (sum_rows(t, s, backend=self.setup.backend) for t, s in zip(back, self.outgoing, strict=False))
        return y, *(column.view_as(self.experts) for column in weights)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=self.setup.group)
        return out
