"""What a dispatcher is given, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from moe_plugin.dispatch.admission import KeptRoutes
from moe_plugin.groups import Group, group_rank, group_size
from moe_plugin_kernels import Backend, SlotOrder

Pieces = tuple[Sequence[Tensor], Sequence[Tensor]]  # w1 and w2 in expert order; each piece is a matrix or a stack


@dataclass(frozen=True)
class DispatchSetup:
    """A dispatcher is built as `dispatcher(setup)`, on every rank of `group`, at the layer's first forward.

    Attributes:
        group: The expert group; None if this rank is alone.
        num_experts: N. Under `lending`, each rank's spare slots count as experts, here and in the kept routes.
        top_k: K.
        max_tokens: A bound on every rank's T, if there is one.
        budget: A bound on the routes kept for one rank; None if dropless.
        backend: `torch` or `triton`, for the kernels that sort and move rows.
        nodes: Each rank's node, numbered from 0. Empty means one node.
        lending: Whether ranks lend experts.
    """

    group: Group
    num_experts: int
    top_k: int
    max_tokens: int | None
    budget: int | None
    backend: Backend
    nodes: tuple[int, ...] = ()
    lending: bool = False

    @property
    def ranks(self) -> int:
        return group_size(self.group)

    @property
    def rank(self) -> int:
        return group_rank(self.group)

    @property
    def local_experts(self) -> int:
        return self.num_experts // self.ranks

    @property
    def relays(self) -> bool:
        """Whether passing tokens through one rank of each node saves bytes between nodes."""
        return 1 < len(set(self.nodes)) < self.ranks and self.top_k > 1

    def reserved_rows(self, tokens: int) -> int:
        """The most routes that can reach one rank if each source has `tokens`."""
        collapsed = self.ranks * tokens * min(self.top_k, self.local_experts)
        return collapsed if self.budget is None else min(collapsed, self.budget)

    def received_rows(self, tokens: int) -> int:
        """The most tokens that can reach one rank if each source has `tokens`."""
        return min(self.ranks * tokens, self.reserved_rows(tokens))


class Borrowed(Protocol):
    """The experts that a rank has borrowed. Their numbers follow those of its own."""

    def compute(
        self,
        experts: Callable[[list[Tensor], list[Tensor], list[bool]], Tensor],
        work: "Work",
        w1: list[Tensor],
        w2: list[Tensor],
        main_grad: Sequence[bool],
    ) -> Tensor:
        """`experts(w1, w2, main_grad)`, with the borrowed matrices as one more piece after the rank's own."""

    def with_borrowed(self, bias: Tensor, work: "Work") -> Tensor:
        """The biases `[E,W]` of the rank's own experts → `[2E,W]`, with its lender's after them. All ranks call it."""


@dataclass(frozen=True)
class Work:
    """What one rank's experts are to do. Rows that no slot refers to are undefined.

    Attributes:
        x: `[S,H]` rows, in any order.
        weights: `[S,J]`, differentiable. They travel with the rows.
        slots: The routes, sorted by local expert.
        counts: `[E]` int64 on the host: each expert's routes, if the dispatcher has already read them.
        loan: The experts that this rank has borrowed, under lending.
    """

    x: Tensor
    weights: Tensor
    slots: SlotOrder
    counts: Tensor | None = None
    loan: Borrowed | None = None


class Transfer(Protocol):
    """One forward's exchange. The shared expert runs between `Dispatcher.start` and `wait`."""

    def wait(self) -> Work:
        """The rows that have arrived for this rank's experts."""

    def combine(self, y: Tensor) -> Tensor:
        """The experts' weighted sums `[S,H]` → each token's sum `[T,H]`."""


class Dispatcher(Protocol):
    """Keeps nothing of a forward: all of that belongs to its `Transfer`."""

    def start(self, x: Tensor, kept: KeptRoutes) -> Transfer:
        """Begin to move the rows of `x [T,H]`."""
