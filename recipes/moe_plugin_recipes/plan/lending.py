"""What lending would have saved and cost in a run's sampled dispatches, by the layer's own plan.

A route costs 18·H·I operations. A copy moves 24·H·I bytes: an expert's 16-bit weights in forward and in backward, and
their gradient in fp32. Times are given as shares of the experts' time without lending, in which H·I cancels.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from moe_plugin.dispatch.loan_plan import LoanPlan
from moe_plugin_recipes.plan.samples import LayerSamples, Setting

_MOST_PLANNED = 2**15  # dispatches times ranks, for each factor; a plan takes one round for each rank


@dataclass(frozen=True)
class Machine:
    link_speeds: Sequence[float] = (300, 50)  # GB/s from one rank, within its node and to other nodes
    tflops: float = 500
    ranks_per_node: int = 8  # of one expert group

    def copy_in_routes(self, same_node: np.ndarray) -> np.ndarray:
        """How many routes a rank computes in the time that it takes to move a copy."""
        return (24 / (1e9 * np.where(same_node, *self.link_speeds))) / (18 / (1e12 * self.tflops))


def lending(drawn: list[LayerSamples], factors: Sequence[float], machine: Machine) -> dict[str, Any] | None:
    """None if no layer has a second expert rank, or no factor leaves room to lend."""
    parts, factors = [part for part in drawn if part.layer.ranks > 1], sorted({c for c in factors if c >= 1})
    if not parts or not factors:
        return None
    stride = -(-sum(len(part.requested) * part.layer.ranks for part in parts) // _MOST_PLANNED)
    return asdict(machine) | {"factors": [_outcome(parts, stride, factor, machine) for factor in factors]}


def _outcome(parts: list[LayerSamples], stride: int, factor: float, machine: Machine) -> dict[str, Any]:
    budgets, dispatches = [part.rows(Setting("rank", factor=factor)) for part in parts], []
    for part, budget in zip(parts, budgets, strict=True):
        dispatches += [_dispatch(counts, budget, machine) for counts in part.requested[::stride] if counts.any()]
    total = {key: float(sum(each[key] for each in dispatches)) for key in _FIGURES}
    count, before = max(len(dispatches), 1), max(total["before"], 1)
    return {
        "factor": factor,
        "own": all((part.layer.overflow, part.layer.factor) == ("lend", factor) for part in parts),
        "rows": max(budgets),
        "dispatches": len(dispatches),
        "lent_routes": total["lent"] / max(total["routes"], 1),
        "expert_copies": total["copies"] / count,
        "copies_across_nodes": total["far"] / count,
        "requested_rank_imbalance": total["requested_imbalance"] / count,
        "executed_rank_imbalance": total["executed_imbalance"] / count,
        "time_saved": (total["before"] - total["after"]) / before,
        "time_copying": total["copying"] / before,
    }


_FIGURES = (
    "routes",
    "lent",
    "copies",
    "far",
    "before",
    "after",
    "requested_imbalance",
    "executed_imbalance",
    "copying",
)


def _dispatch(requested: np.ndarray, budget: int, machine: Machine) -> dict[str, float]:
    """A layer takes as long as its fullest rank, and copying as long as its busiest lender."""
    nodes = np.arange(len(requested)) // machine.ranks_per_node
    plan = LoanPlan.of(torch.from_numpy(requested).long(), torch.from_numpy(nodes), budget)
    lenders, borrowed = plan.lenders.numpy().clip(min=0), plan.borrowed.numpy()
    before, after = plan.demand.numpy().sum(1), plan.held.numpy().sum(1)
    copies, same_node = (borrowed > 0).sum(1), nodes == nodes[lenders]
    return {
        "routes": before.sum(),
        "lent": borrowed.sum(),
        "copies": copies.sum(),
        "far": copies[~same_node].sum(),
        "before": before.max(),
        "after": after.max(),
        "requested_imbalance": before.max() / before.mean(),
        "executed_imbalance": after.max() / after.mean(),
        "copying": np.bincount(lenders, copies * machine.copy_in_routes(same_node)).max(),
    }
