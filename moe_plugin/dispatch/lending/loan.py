"""One forward's borrowed experts: when their matrices move, and how their gradients return to the owners."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_plugin.dispatch.admission import KeptRoutes, places_in_split
from moe_plugin.dispatch.exchange import ExchangeTransfer, SideStream
from moe_plugin.dispatch.lending.slots import Carrier, Layout, MessageCarrier, PeerCarrier, SpareSlots
from moe_plugin.dispatch.protocol import Dispatcher, Pieces, Work
from moe_plugin.dispatch.rowwise import RowwiseDispatcher
from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group, gathered, scattered_sum
from moe_plugin_kernels import Backend, sort_slots
from moe_plugin_kernels.main_grad import main_grad_of
from moe_plugin_kernels.matrices import Matrices
from moe_plugin_kernels.second_derivative import refuse_second_derivative
from moe_plugin_kernels.tracing import eager


class LendingTransfer:
    """The transfer of `dispatcher`, with the overflow's routes sent to the ranks that borrow their experts."""

    def __init__(
        self, dispatcher: Dispatcher, x: Tensor, kept: KeptRoutes, weights: Pieces, group: Group, backend: Backend
    ) -> None:
        assert kept.loans is not None and group is not None
        places = places_in_split(kept.experts, sort_slots(kept.experts, kept.kept.shape[1], backend=backend))
        experts, counts = kept.loans.deal(kept.kept, group.rank(), kept.experts, places)
        w1, w2 = (Matrices([piece.detach() for piece in pieces]) for pieces in weights)
        if any(type(piece) is not Tensor or not piece.untyped_storage().nbytes() for piece in (*w1.pieces, *w2.pieces)):
            raise ConfigError(
                "reads the experts' weights before their forward, and they are sharded or "
                "quantised then; let FSDP wrap the whole MoE layer, or set <section>capacity.overflow=drop.",
                "capacity.overflow",
                "lend",
                quoted=False,
            )
        layout = Layout((w1.count, w1.height, w1.width), (w2.count, w2.height, w2.width), x.dtype)
        by_peers = isinstance(dispatcher, RowwiseDispatcher)
        slots = SpareSlots.of(group, x.device, layout, by_peers)
        self._loan = Loan((PeerCarrier if by_peers else MessageCarrier)(slots, kept.loans, backend), weights)
        self._side, self._local = SideStream(x.device), w1.count
        # Messages need the plan on the host. On a GPU they are left to `wait`, to share the dispatcher's host wait.
        self._held_back = self._side.active and not by_peers
        if not self._held_back:
            self._loan.request(self._side)
        self._transfer = dispatcher.start(x, replace(kept, experts=experts, requested=counts, kept=counts, loans=None))

    @eager
    def wait(self, *alias: Tensor | None) -> Work:
        transfer = self._transfer
        if self._held_back:
            if isinstance(transfer, ExchangeTransfer) and transfer.after_host_wait:
                transfer.depart()  # It waits for a later point, and the rows go first.
            else:
                self._side.wait_on_host()
            # Before the rows arrive: what they then free must not serve the matrices' cast. See `SideStream`.
            self._loan.request(self._side)
        work = transfer.wait(*alias)
        if self._loan.carrier.idle:
            return Work(work.x, work.weights, replace(work.slots, offsets=work.slots.offsets[: self._local + 1]))
        return replace(work, loan=self._loan)

    @eager
    def combine(self, y: Tensor, *addend: Tensor | None) -> Tensor:
        total, loan, device = self._transfer.combine(y, *addend), self._loan, y.device
        if y.requires_grad:  # In backward too, the matrices travel while the rows do.
            total.register_hook(lambda _: loan.request(SideStream(device)))
        return total


class Loan:
    """Other layers and microbatches use the slots between a forward and its backward, which then fills them again."""

    def __init__(self, carrier: Carrier, own: Pieces) -> None:
        self.carrier, self.slots = carrier, carrier.slots
        # An alias follows a storage that FSDP frees and allocates again, but not an assignment to `data`.
        self._own, self._aliases = own, [[piece.detach() for piece in pieces] for pieces in own]
        self._side: SideStream | None = None
        self.key = object()  # Slots that held the loan itself would keep its layer's weights alive.
        self.depends_on: list[Tensor] = []  # in a backward under create_graph: what the gradients are functions of

    def request(self, side: SideStream) -> None:
        self._check_unmoved()
        if self.slots.holder is not self.key and not self.carrier.idle:
            side.run(self.slots.finish)
            side.run(self.carrier.lend, [Matrices(aliases) for aliases in self._aliases])
            self.slots.holder, self._side = self.key, side

    def _check_unmoved(self) -> None:
        """Backward reads the aliases. If their memory now serves another layer, its gradients would be wrong."""
        pairs = zip(chain(*self._own), chain(*self._aliases), strict=True)
        if any(piece.data_ptr() != alias.data_ptr() for piece, alias in pairs):
            raise RuntimeError(
                "The experts' weights were moved to other memory between a forward and its backward, which lending "
                "cannot follow; turn off what moves them, such as fsdp_double_buffer, or set capacity.overflow=drop."
            )

    def receive(self) -> None:
        self.request(SideStream(self.slots.weights[0].device))
        assert self._side is not None
        self._side.join()
        self.slots.finish()

    @eager
    def compute(
        self,
        experts: Callable[[list[Tensor], list[Tensor], list[bool]], Tensor],
        work: Work,
        w1: list[Tensor],
        w2: list[Tensor],
        main_grad: Sequence[bool],
    ) -> Tensor:
        self.receive()
        own, flags = [*w1, *w2], [*main_grad, *main_grad]
        *aliases, spare_w1, spare_w2 = _Collect.apply(self, flags, work.x, work.weights, *own)
        # A piece with a `main_grad` must be passed as itself.
        own = [piece if flag else alias for piece, alias, flag in zip(own, aliases, flags, strict=True)]
        for stack, gradient in zip((spare_w1, spare_w2), self.slots.gradients, strict=True):
            vars(stack)["main_grad"] = gradient
        y = experts([*own[: len(w1)], spare_w1], [*own[len(w1) :], spare_w2], [*main_grad, True])
        if _is_captured(y):  # Other graphs may use the slots between the replays of this one and of its backward.
            self.slots.holder = None
        return _Refill.apply(self, y)[0]

    @eager
    def with_borrowed(self, bias: Tensor, work: Work) -> Tensor:
        return _BorrowBiases.apply(self.carrier, work.x, work.weights, bias)


def _is_captured(y: Tensor) -> bool:
    return y.is_cuda and torch.cuda.is_current_stream_capturing()


class _Refill(torch.autograd.Function):
    """The identity after the experts. Its backward prepares the slots for theirs."""

    @staticmethod
    def forward(ctx: Any, loan: Loan, y: Tensor) -> tuple[Tensor, Tensor]:
        ctx.loan, marker = loan, y.new_empty(0)
        ctx.save_for_backward(marker)
        return y.detach(), marker

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[None, Tensor]:
        # Unpacking comes first: under checkpointing it runs forwards again, which would overwrite the slots.
        loan, (marker,) = ctx.loan, ctx.saved_tensors
        loan.depends_on = [grad, marker] if torch.is_grad_enabled() else []
        loan.receive()
        loan.carrier.clear_gradients()
        return None, grad


class _BorrowBiases(torch.autograd.Function):
    """Biases are small, so each rank gathers all of them. The rows and their weights are inputs as in `_Collect`."""

    @staticmethod
    def forward(ctx: Any, carrier: Carrier, x: Tensor, weights: Tensor, own: Tensor) -> Tensor:
        ctx.carrier = carrier
        return torch.cat([own, gathered(own[None], carrier.slots.group).index_select(0, carrier.lender)[0]])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, Tensor]:
        group = ctx.carrier.slots.group
        own, borrowed = grad.to(torch.promote_types(grad.dtype, torch.float32)).chunk(2)
        by_owner = own.new_zeros(group.size(), *own.shape).index_copy_(0, ctx.carrier.lender, borrowed[None])
        return None, None, None, (own + scattered_sum(by_owner, group)[0]).to(grad.dtype)


class _Collect(torch.autograd.Function):
    """Before the experts: their own pieces, and then the two stacks of slots. Its backward adds the lent gradients.

    Every parameter is an input, so the hook that lets DDP reduce its `main_grad` cannot run before that. The rows and
    their weights are inputs so that a rank whose own experts are frozen still returns what it has borrowed.
    """

    @staticmethod
    def forward(ctx: Any, loan: Loan, main_grad: list[bool], *tensors: Tensor) -> tuple[Tensor, ...]:
        pieces = tensors[2:]
        ctx.loan, ctx.main_grad, ctx.pieces = loan, main_grad, pieces
        ctx.set_materialize_grads(False)
        aliases = [piece.detach() for piece in pieces]
        ctx.mark_non_differentiable(*(a for a, piece in zip(aliases, pieces, strict=True) if not piece.requires_grad))
        # `data` has a version counter of its own, so autograd does not object when the slots are filled again.
        return *aliases, *(stack.data for stack in loan.slots.weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        loan, own = ctx.loan, grads[:-2]
        if loan.slots.holder is not loan.key:
            raise RuntimeError("Two layers with borrowed experts ran their backwards at once; run them in turn.")
        pieces = zip(ctx.pieces, own, ctx.main_grad, strict=True)
        found = [main_grad_of(piece) if flag and piece.requires_grad else grad for piece, grad, flag in pieces]
        # Borrowers cannot know which pieces are frozen. Those gradients go into memory that nobody reads.
        dtype = next((target for target in found if target is not None), ctx.pieces[0]).dtype
        targets = [torch.empty_like(p, dtype=dtype) if t is None else t for p, t in zip(ctx.pieces, found, strict=True)]
        with torch.no_grad():
            half = len(targets) // 2
            loan.carrier.collect([Matrices(targets[:half]), Matrices(targets[half:])])
        # The next backward must begin with a `lend`, after which no lender still reads these gradients.
        loan.slots.holder, depends_on, loan.depends_on = None, loan.depends_on, []
        return None, None, None, None, *refuse_second_derivative(own, depends_on)
