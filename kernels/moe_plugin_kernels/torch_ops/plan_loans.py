import numpy as np
import torch
from torch import Tensor


def plan_loans(demand: Tensor, nodes: Tensor, budget: int, same_node: int) -> tuple[Tensor, Tensor]:
    """On the host, where NumPy's small operations cost a tenth of PyTorch's."""
    left, node = np.array(demand.tolist(), np.int64), np.array(nodes.tolist())
    lenders, borrowed = np.full(len(left), -1, np.int64), np.zeros_like(left)
    room = budget - left.sum(1)  # Negative for a rank that overflows, and zero for one that has borrowed.
    slack = int(room.sum())
    while room[lender := room.argmin()] < 0 <= slack:
        excess = -room[lender]
        worth = np.minimum(room, excess) * np.where(node == node[lender], same_node, 1)
        borrower = np.where(worth == worth.max(), room, budget + 1).argmin()
        taken = max(min(room[borrower], excess), room[borrower] - slack)
        busiest = np.argsort(-left[lender], kind="stable")
        routes = left[lender, busiest]
        borrowed[borrower, busiest] = np.minimum(routes, np.maximum(taken - (routes.cumsum() - routes), 0))
        left[lender] -= borrowed[borrower]
        slack -= room[borrower] - taken
        lenders[borrower], room[borrower], room[lender] = lender, 0, taken - excess
    return torch.from_numpy(lenders).to(demand.device), torch.from_numpy(borrowed).to(demand.device)
