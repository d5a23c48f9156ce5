"""Score tables whose balance loss is 1 or less under an uneven load, put through the layer beside their closed forms.

Each is labelled with its equation's number in Section 10.7 of the Olmo-core 3 report.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_plugin import Balance, MoE, MoEConfig, Step, record_routes
from moe_plugin.diagnostics.batch import batch_metrics

EPSILON = 1e-7  # the winners' lead, where the report takes a limit


@dataclass(frozen=True)
class ScoreTable:
    name: str
    scores: Tensor  # [T,N] fp64
    top_k: int
    closed_form: float


def the_reports_tables() -> Iterator[ScoreTable]:
    # Ties go to the lower index, so uniform scores send every token to expert 0.
    yield ScoreTable("uniform scores, N=64", torch.full((64, 64), 1 / 64, dtype=torch.float64), 1, 1)
    six_tokens = torch.tensor([[1, 0]] * 2 + [[0.4, 0.6]] * 4, dtype=torch.float64)
    yield ScoreTable("six tokens on two experts", six_tokens, 1, 14 / 15)
    yield two_experts(1, 3)
    yield two_experts(1, 4)
    yield dead_experts(64, 16, 1)
    yield dead_experts(64, 16, 4)


def two_experts(wins: int, tokens: int) -> ScoreTable:
    """The first expert wins `wins` of the tokens outright, and only just loses the others."""
    rows = [[1, 0]] * wins + [[0.5 - EPSILON, 0.5 + EPSILON]] * (tokens - wins)
    x = wins / tokens
    return ScoreTable(
        f"two experts, split {wins}:{tokens - wins}", torch.tensor(rows, dtype=torch.float64), 1, 1 - x + 2 * x**2
    )


def dead_experts(experts: int, active: int, top_k: int) -> ScoreTable:
    """The active experts win in turn, each just ahead of all the dead ones."""
    dead = experts - active
    scores = torch.zeros(active, experts, dtype=torch.float64)
    scores[:, active:] = (1 - top_k * EPSILON) / (dead + top_k)
    winners = (torch.arange(active)[:, None] + torch.arange(top_k)) % active
    scores.scatter_(1, winners, (1 + dead * EPSILON) / (dead + top_k))
    name = f"{active} of {experts} experts active, top-{top_k}"
    return ScoreTable(name, scores, top_k, experts * top_k / (active * (dead + top_k)))


def evaluate(table: ScoreTable) -> dict[str, float]:
    """The loss that a training step reports when the router gives these scores, and the batch's metrics."""
    experts = table.scores.shape[1]
    layer = MoE(MoEConfig(experts, 1, experts, table.top_k, normalize=False, balance=Balance("local", 1.0))).double()
    torch.nn.init.eye_(layer.router.weight)  # so that the input is the logits
    step = Step(layer)
    step.begin()
    with record_routes(layer) as selections:
        layer(table.scores.clamp(min=1e-30).log()).sum().backward()
    ((name, report),) = step.end().items()
    metrics = {key: float(value) for key, value in batch_metrics(table.scores, selections[name][0]).items()}
    return {"balance_loss": float(report.losses["local"]), "closed_form": table.closed_form} | metrics
