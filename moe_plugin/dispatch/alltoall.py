"""Each kept route's row goes to its owner in one all-to-all: any backend, any number of nodes, one host wait."""

from dataclasses import replace
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.admission import KeptRoutes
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
        self.traffic = by_owner.sum(2).to("cpu", non_blocking=True)

    @cached_property
    def sent(self) -> list[int]:
        return self.traffic[self.setup.rank].tolist()

    @cached_property
    def received(self) -> list[int]:
        return self.traffic[:, self.setup.rank].tolist()

    @cached_property
    def outgoing(self) -> tuple[SlotOrder, SlotOrder]:
        """The send order for rows (K slots each), and for their weights (one each)."""
        rows = sort_slots(self.experts, self.setup.num_experts, sum(self.sent))
        return rows, replace(rows, position=rows.position.view(-1, 1))

    @cached_property
    def slots(self) -> SlotOrder:
        splits = torch.repeat_interleave(self.arriving, output_size=sum(self.received))
        return sort_slots(splits[:, None] % self.setup.local_experts, self.setup.local_experts)

    def send(self, *tokens: Tensor) -> Rows:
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
