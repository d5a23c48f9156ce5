"""A rank's spare slots, which all layers of one shape share, and the two ways in which matrices reach them."""

import abc
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.dispatch.loan_plan import LoanPlan
from moe_plugin.dispatch.peer_memory import ALIGNMENT, PeerMemory
from moe_plugin_kernels import Backend
from moe_plugin_kernels.lending import add_peer_matrices, clear_matrices, push_matrices
from moe_plugin_kernels.matrices import Matrices


class Layout(NamedTuple):
    """Four stacks in one buffer: the slots of w1 and w2 in `dtype`, and then their gradients in at least fp32."""

    w1: tuple[int, int, int]
    w2: tuple[int, int, int]
    dtype: torch.dtype

    @property
    def stacks(self) -> list[tuple[tuple[int, int, int], torch.dtype]]:
        dtypes = self.dtype, torch.promote_types(self.dtype, torch.float32)
        return [(shape, dtype) for dtype in dtypes for shape in (self.w1, self.w2)]

    @property
    def starts(self) -> list[int]:
        """The byte offset of each stack, and then the buffer's size."""
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in self.stacks)
        return [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]


class SpareSlots:
    def __init__(self, group: dist.ProcessGroup, device: torch.device, layout: Layout, in_peer_memory: bool) -> None:
        self.group, self.starts = group, layout.starts
        self.memory = PeerMemory(group, device, self.starts[-1], channel=1) if in_peer_memory else None
        if self.memory is None:
            buffer = torch.empty(self.starts[-1], dtype=torch.uint8, device=device)
        else:
            buffer = self.memory.peers.buffers[group.rank()]
        stacks = [
            buffer[start:].view(dtype)[: math.prod(shape)].view(shape)
            for start, (shape, dtype) in zip(self.starts, layout.stacks, strict=False)
        ]
        self.weights, self.gradients = stacks[:2], stacks[2:]
        self.holder: object = None  # stands for the loan whose matrices are in the slots, or on their way
        self.pending: list[Any] = []  # transfers that have begun

    @staticmethod
    def of(group: dist.ProcessGroup, device: torch.device, layout: Layout, in_peer_memory: bool) -> "SpareSlots":
        """Collective, the first time."""
        key = group, device, layout, in_peer_memory
        if key not in _slots:
            with torch.inference_mode(False):  # Validation may come first, and training writes here too.
                _slots[key] = SpareSlots(*key)
        return _slots[key]

    def finish(self) -> None:
        while self.pending:
            self.pending.pop().wait()


_slots: dict[tuple[Any, ...], SpareSlots] = {}


class Carrier(abc.ABC):
    """Moves one plan's matrices. `own` holds this rank's w1 and w2, or their gradients. All ranks make each call."""

    def __init__(self, slots: SpareSlots, plan: LoanPlan, backend: Backend) -> None:
        self.slots, self.rank, self.backend = slots, slots.group.rank(), backend
        self.in_use = plan.borrowed[self.rank] > 0
        self.lender = plan.lenders[self.rank, None].clamp(min=0)  # [1]; any rank, if no slot is in use

    @property
    def idle(self) -> bool:
        """Whether the host knows that no rank borrows."""
        return False

    @abc.abstractmethod
    def lend(self, own: Sequence[Matrices]) -> None:
        """Begin to fill the borrowers' slots. `SpareSlots.finish` waits for that."""

    def clear_gradients(self) -> None:
        for stack in self.slots.gradients:
            clear_matrices(stack, self.in_use, self.backend)

    @abc.abstractmethod
    def collect(self, own: Sequence[Matrices]) -> None:
        """Sum the borrowers' gradients in rank order, and add the sums to `own`."""


class PeerCarrier(Carrier):
    """Lenders write into their borrowers' slots, and read the gradients there. The plan stays on the device."""

    def __init__(self, slots: SpareSlots, plan: LoanPlan, backend: Backend) -> None:
        super().__init__(slots, plan, backend)
        assert slots.memory is not None
        self.memory, self.lent = slots.memory, (plan.borrowed > 0) & (plan.lenders == self.rank)[:, None]

    def lend(self, own: Sequence[Matrices]) -> None:
        self.memory.barrier()  # All ranks have finished with their slots, and with their borrowers' gradients.
        for matrices, stack, start in zip(own, self.slots.weights, self.slots.starts, strict=False):
            push_matrices(matrices, self.memory.peers, self.lent, start, stack.dtype, self.backend)
        self.memory.barrier()

    def collect(self, own: Sequence[Matrices]) -> None:
        self.memory.barrier()
        for matrices, stack, start in zip(own, self.slots.gradients, self.slots.starts[2:], strict=False):
            add_peer_matrices(matrices, self.memory.peers, self.lent, start, stack.dtype, self.backend)


class MessageCarrier(Carrier):
    """Point-to-point messages, on any backend. Its methods read the plan on the host, so they follow a host wait."""

    def __init__(self, slots: SpareSlots, plan: LoanPlan, backend: Backend) -> None:
        super().__init__(slots, plan, backend)
        self._plan = torch.cat([plan.lenders[:, None], plan.borrowed], 1).to("cpu", non_blocking=True)

    @cached_property
    def _loans(self) -> list[tuple[int, int, list[int]]]:
        """The lender, the borrower and the experts of each loan, by borrower."""
        rows = enumerate(self._plan.tolist())
        return [(row[0], rank, [e for e, routes in enumerate(row[1:]) if routes]) for rank, row in rows if row[0] >= 0]

    @property
    def idle(self) -> bool:
        return not self._loans

    def lend(self, own: Sequence[Matrices]) -> None:
        messages, stacks = [], self.slots.weights
        for lender, borrower, experts in self._loans:
            if self.rank == lender:
                matrices = [matrices.unbind() for matrices in own]
                lent = [each[expert].to(stacks[0].dtype) for expert in experts for each in matrices]
                messages += self._messages(dist.isend, lent, borrower)
            if self.rank == borrower:
                messages += self._messages(dist.irecv, [stack[e] for e in experts for stack in stacks], lender)
        self._begin(messages)

    def collect(self, own: Sequence[Matrices]) -> None:
        stacks = self.slots.gradients
        # NCCL receives nothing until these are sent. That cannot deadlock, because loans form no cycle.
        for lender, borrower, experts in self._loans:
            if self.rank == borrower:
                self._begin(self._messages(dist.isend, [stack[e] for e in experts for stack in stacks], lender))
        totals: dict[tuple[int, int], Tensor] = {}
        for lender, borrower, experts in self._loans:  # One borrower at a time, so memory does not grow with the ranks.
            if self.rank == lender:
                parts = {(e, which): torch.empty_like(stacks[which][e]) for e in experts for which in range(2)}
                self._begin(self._messages(dist.irecv, list(parts.values()), borrower))
                self.slots.finish()
                totals |= {key: totals[key].add_(part) if key in totals else part for key, part in parts.items()}
        self.slots.finish()
        targets = [matrices.unbind() for matrices in own]
        for (expert, which), total in totals.items():
            targets[which][expert].add_(total)

    def _messages(self, operation: Any, tensors: list[Tensor], peer: int) -> list[dist.P2POp]:
        return [dist.P2POp(operation, tensor, group=self.slots.group, group_peer=peer) for tensor in tensors]

    def _begin(self, messages: list[dist.P2POp]) -> None:
        if messages:
            self.slots.pending += dist.batch_isend_irecv(messages)
