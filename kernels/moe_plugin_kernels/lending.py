"""The operations behind lending experts: the plan, and moving matrices through peer memory under a mask.

P is the number of ranks. None of the Triton versions makes the host wait, and none touches a matrix that is masked out.
"""

from typing import Any

import torch
from torch import Tensor

from .backend import Backend, operations
from .matrices import Matrices
from .peers import Peers
from .tracing import operator

# A route that is lent within the lender's node is worth this many that leave it: about the ratio of the links' speeds.
SAME_NODE = 8


def _planned(demand: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return demand.new_empty(demand.shape[0]), torch.empty_like(demand)


@operator(_planned)
def plan_loans(demand: Tensor, nodes: Tensor, budget: int, backend: str) -> tuple[Tensor, Tensor]:
    """Each rank's lender `[P]`, or -1, and the routes `[P,E]` that it takes of each of that lender's experts.

    `demand [P,E]` holds each expert's routes, at most P·`budget` in all, and `nodes [P]` each rank's node; all int64.
    No rank is left with more than `budget`. Each round serves the fullest rank, with ties to the lower index:

    1. The borrower is the rank that can take most of the excess, weighted by `SAME_NODE`. Among equals it is the one
       with least room. A rank borrows only once, so one spare slot for each expert is enough.
    2. It takes the excess, or as much as it has room for. The room that it leaves is lost to later rounds, so it takes
       more if the remaining ranks could not hold all routes otherwise. The lender then has room, and may borrow.
    3. The routes come from the lender's busiest experts first, which needs the fewest copies.

    A rank never lends after it has borrowed, so loans form no cycle, and there are fewer than P rounds.
    """
    if demand.dim() != 2 or nodes.shape != demand.shape[:1] or not demand.dtype == nodes.dtype == torch.int64:
        raise ValueError(
            f"demand and nodes must be int64 [P,E] and [P], not {tuple(demand.shape)}, {tuple(nodes.shape)}"
        )
    chosen: Any = backend
    return operations(chosen).plan_loans(demand.contiguous(), nodes.contiguous(), budget, SAME_NODE)


def push_matrices(
    own: Matrices, peers: Peers, wanted: Tensor, start: int, dtype: torch.dtype, backend: Backend
) -> None:
    """Where `wanted[p,e]`, write matrix e into place e of the stack of `dtype` at byte `start` of peer p's buffer."""
    _check(own, peers, wanted, start, dtype)
    operations(backend).push_matrices(own, peers.buffers, peers.addresses, wanted.contiguous(), start, dtype)


def add_peer_matrices(
    own: Matrices, peers: Peers, wanted: Tensor, start: int, dtype: torch.dtype, backend: Backend
) -> None:
    """The adjoint of `push_matrices`: sum those places in `dtype`, in rank order, and add the sum to matrix e."""
    _check(own, peers, wanted, start, dtype)
    operations(backend).add_peer_matrices(own, peers.buffers, peers.addresses, wanted.contiguous(), start, dtype)


def clear_matrices(stack: Tensor, wanted: Tensor, backend: Backend) -> None:
    """Zero `stack[e]` where `wanted[e]`."""
    if not stack.is_contiguous() or wanted.shape != stack.shape[:1] or wanted.dtype != torch.bool:
        raise ValueError(f"wanted must hold one bool for each of the {len(stack)} contiguous matrices")
    operations(backend).clear_matrices(stack, wanted.contiguous())


def _check(own: Matrices, peers: Peers, wanted: Tensor, start: int, dtype: torch.dtype) -> None:
    if wanted.shape != (len(peers.buffers), own.count) or wanted.dtype != torch.bool:
        raise ValueError(f"wanted must be bool [{len(peers.buffers)},{own.count}], not {tuple(wanted.shape)}")
    if start % 16 or not 0 <= start <= len(peers.buffers[0]) - own.count * own.height * own.width * dtype.itemsize:
        raise ValueError(f"start is {start}; it must be a multiple of 16 that leaves room for the matrices")
    if not all(piece.is_contiguous() and piece.dtype == own.dtype for piece in own.pieces):
        raise ValueError("the matrices must be contiguous, and of one dtype")
