"""One program, which holds the whole plan in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, next_power_of_2


def plan_loans(demand: Tensor, nodes: Tensor, budget: int, same_node: int) -> tuple[Tensor, Tensor]:
    (ranks, experts), lenders, borrowed = demand.shape, torch.empty_like(nodes), torch.empty_like(demand)
    sizes = {"P": ranks, "E": experts, "BP": next_power_of_2(ranks), "BE": next_power_of_2(experts)}
    warps = min(max(sizes["BP"] * sizes["BE"] // 512, 1), 16)
    launch(_plan_loans, (1,), demand, nodes, lenders, borrowed, budget, same_node, **sizes, num_warps=warps)
    return lenders, borrowed


@triton.jit(do_not_specialize=["budget"], do_not_specialize_on_alignment=["demand", "nodes"])
def _plan_loans(
    demand: tl.tensor,
    nodes: tl.tensor,
    lenders: tl.tensor,
    borrowed: tl.tensor,
    budget: tl.int64,
    SAME_NODE: tl.constexpr,
    P: tl.constexpr,
    E: tl.constexpr,
    BP: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    rank, expert = tl.arange(0, BP), tl.arange(0, BE)
    cells, inside = rank[:, None] * E + expert[None, :], (rank[:, None] < P) & (expert[None, :] < E)
    left = tl.load(demand + cells, inside, 0).to(tl.int32)  # Routes are numbered in int32.
    node = tl.load(nodes + rank, rank < P, -1)
    room = tl.where(rank < P, budget - tl.sum(left, axis=1).to(tl.int64), 0)
    slack = tl.sum(room)
    lender_of, loans = tl.full((BP,), -1, tl.int32), tl.zeros((BP, BE), tl.int32)
    while (tl.min(room) < 0) & (slack >= 0):
        excess, lender = -tl.min(room), tl.argmin(room, axis=0)
        home = tl.sum(tl.where(rank == lender, node, 0))
        worth = tl.minimum(room, excess) * tl.where(node == home, SAME_NODE, 1)
        fit = tl.where(worth == tl.max(worth), room, budget + 1)
        free, borrower = tl.min(fit), tl.argmin(fit, axis=0)
        taken = tl.maximum(tl.minimum(free, excess), free - slack)

        routes = tl.sum(tl.where(rank[:, None] == lender, left, 0), axis=0)
        loan, needed = tl.zeros((BE,), tl.int32), taken.to(tl.int32)
        while needed > 0:
            part = tl.minimum(tl.max(routes - loan), needed)
            loan += tl.where(expert == tl.argmax(routes - loan, axis=0), part, 0)
            needed -= part

        left -= tl.where(rank[:, None] == lender, loan[None, :], 0)
        loans = tl.where(rank[:, None] == borrower, loan[None, :], loans)
        lender_of = tl.where(rank == borrower, lender, lender_of)
        slack -= free - taken
        room = tl.where(rank == borrower, 0, tl.where(rank == lender, taken - excess, room))
    tl.store(lenders + rank, lender_of.to(tl.int64), rank < P)
    tl.store(borrowed + cells, loans.to(tl.int64), inside)
