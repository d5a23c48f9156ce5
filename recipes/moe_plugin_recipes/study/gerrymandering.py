"""The Token Gerrymandering study: score tables that fool the balance loss, and a small branched run."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

from moe_plugin import Balance
from moe_plugin.diagnostics.batch import batch_metrics
from moe_plugin_recipes.study import score_tables
from moe_plugin_recipes.study.batches import Batches
from moe_plugin_recipes.study.domains import Domain
from moe_plugin_recipes.study.figures import panels
from moe_plugin_recipes.study.results import BySeed, Result, by_seed, differences, spread, summary, table
from moe_plugin_recipes.study.settings import Gerrymandering
from moe_plugin_recipes.study.trainer import Trainer

Curve = list[dict[str, float]]  # the step and its metrics, at each evaluation

_EVALUATIONS = 20
_METRICS = {
    "loss": "Cross-entropy",
    "balance_loss": "Balance loss",
    "objective": "Objective: both losses",
    "imbalance": "Imbalance, mean",
    "imbalance_worst": "Imbalance, worst",
    "centred_product": "Centred product",
    "hard_norm": "‖f − u‖",
    "soft_norm": "‖P − u‖",
    "margin": "Top-K margin",
    "never_selected_mass": "Soft mass, never selected",
}


def run(settings: Gerrymandering, domains: Sequence[Domain]) -> Result:
    tables = {table.name: score_tables.evaluate(table) for table in score_tables.the_reports_tables()}
    batches = Batches(settings, domains)
    seeds = trange(settings.seed, settings.seed + settings.seeds, unit="seed", leave=False, disable=None)
    runs = [branched_run(settings, batches, seed) for seed in seeds]
    curves = {part: [parts[part] for parts in runs] for part in runs[0]}
    ends = {part: by_seed([curve[-1] for curve in found]) for part, found in curves.items()}
    values: dict[str, Any] = {"tables": tables}
    values |= {part: summary(ends[part]) | {"curves": curves[part]} for part in curves}
    for branch in ("high", "low"):
        values[branch]["seeds_with_signature"] = sum(map(shows_signature, curves[branch]))
        values[branch]["seeds_anti_aligned"] = sum(value < 0 for value in ends[branch]["centred_product"])
    text = "\n\n".join([_tables_text(tables), _training_text(settings, ends), _verdict(settings, values)])
    return Result(values, text, _figure(settings, curves))


def branched_run(settings: Gerrymandering, batches: Batches, seed: int) -> dict[str, Curve]:
    """A `trunk` at the high coefficient, and `high` and `low` branches from its weights and optimizer state."""

    def start(coeff: float) -> Trainer:
        return Trainer(settings, settings.layer(balance=Balance(settings.scope, coeff)), seed)

    def advance(trainer: Trainer, coeff: float, until: int) -> Curve:
        curve = [_observe(settings, trainer, batches.held_out, coeff)]
        while trainer.number < until:
            trainer.train(batches.mixed(seed, trainer.number))
            if trainer.number == until or trainer.number % max(1, settings.steps // _EVALUATIONS) == 0:
                curve.append(_observe(settings, trainer, batches.held_out, coeff))
        return curve

    trunk = start(settings.high)
    curves = {"trunk": advance(trunk, settings.high, settings.branch_step)}
    checkpoint = trunk.checkpoint()
    for name, coeff in (("high", settings.high), ("low", settings.low)):
        branch = start(coeff)
        branch.restore(checkpoint)
        curves[name] = advance(branch, coeff, settings.steps)
    return curves


def shows_signature(curve: Curve) -> bool:
    """Gerrymandering, from a branch's start to its end: a lower objective, with a worse model and a worse load."""
    change = {metric: curve[-1][metric] - curve[0][metric] for metric in ("objective", "loss", "imbalance_worst")}
    return change["objective"] < 0 and change["loss"] > 0 and change["imbalance_worst"] > 0


def _observe(settings: Gerrymandering, trainer: Trainer, held_out: Tensor, coeff: float) -> dict[str, float]:
    """Metrics of each balance batch of each layer, averaged. Comparing them needs the same text each time."""
    loss, layers = trainer.evaluate(held_out.transpose(0, 1))  # The domains alternate, as in a training step.
    tokens = settings.sequence_length * (1 if settings.scope == "instance" else settings.batch)
    found = [
        batch_metrics(scores, experts)
        for layer in layers
        for scores, experts in zip(layer.routes.scores.split(tokens), layer.routes.experts.split(tokens), strict=True)
    ]
    metrics = {key: torch.stack([batch[key] for batch in found]) for key in found[0]}
    point = {"step": trainer.number, "loss": loss} | {key: float(values.mean()) for key, values in metrics.items()}
    point["imbalance_worst"] = float(metrics["imbalance"].max())
    point["balance_loss"] = 1 + point["centred_product"]
    point["objective"] = loss + coeff * len(layers) * point["balance_loss"]
    return point


def _tables_text(tables: dict[str, dict[str, float]]) -> str:
    columns = {
        "balance_loss": "Balance loss",
        "closed_form": "Closed form",
        "imbalance": "Imbalance",
        "centred_product": "Centred product",
        "never_selected_mass": _METRICS["never_selected_mass"],
    }
    rows = ([name, *(f"{found[key]:z.4f}" for key in columns)] for name, found in tables.items())
    return table(["Score table", *columns.values()], rows)


def _training_text(settings: Gerrymandering, ends: dict[str, BySeed]) -> str:
    header = ["Held-out text", f"Step {settings.branch_step}", f"End, λ={settings.high}", f"End, λ={settings.low}"]
    rows = []
    for metric, label in _METRICS.items():
        # Each branch has an objective of its own, so theirs cannot be compared.
        gap = "" if metric == "objective" else spread(differences(ends["high"][metric], ends["low"][metric]), 4)
        rows.append([label, *(spread(end[metric], 4) for end in ends.values()), gap])
    return table([*header, "High − low"], rows)


def _verdict(settings: Gerrymandering, values: dict[str, Any]) -> str:
    lines = [
        f"λ={coeff}: {values[branch]['seeds_anti_aligned']} of {settings.seeds} seeds end anti-aligned (balance loss "
        f"below 1); in {values[branch]['seeds_with_signature']}, the objective fell while cross-entropy and the worst "
        "imbalance rose."
        for branch, coeff in (("high", settings.high), ("low", settings.low))
    ]
    return "\n".join(["Mean ± standard deviation over seeds.", *lines])


def _figure(settings: Gerrymandering, curves: dict[str, list[Curve]]) -> Figure:
    figure, (two, many, *axes) = panels("Token Gerrymandering (thin lines: seeds; thick: their mean)", 3, 4)
    _draw_family(two, {wins / 24: score_tables.two_experts(wins, 24) for wins in range(13)}, "closed form")
    two.set(title="Two experts: balance loss", xlabel="the colder expert's share")
    for top_k, label in ((1, "closed form, K=1"), (4, "closed form, K=4")):
        counts = (top_k, *range(top_k + 1, 8), *range(8, 60, 4), 60, 62, 63, 64)
        _draw_family(many, {active: score_tables.dead_experts(64, active, top_k) for active in counts}, label)
    many.set(title="64 experts: balance loss", xlabel="active experts")
    for panel, (metric, title) in zip(axes, _METRICS.items(), strict=True):
        for branch, coeff, colour in (("high", settings.high, "C3"), ("low", settings.low, "C0")):
            # The untrained model would set the scale of every panel.
            before = [trunk[1:] if branch == "high" else [] for trunk in curves["trunk"]]
            whole = [trunk + curve for trunk, curve in zip(before, curves[branch], strict=True)]
            steps = [point["step"] for point in whole[0]]
            points = [[point[metric] for point in same_step] for same_step in zip(*whole, strict=True)]
            panel.plot(steps, points, color=colour, linewidth=0.6, alpha=0.5)
            panel.plot(steps, list(map(statistics.fmean, points)), color=colour, label=f"λ={coeff}")
        panel.axvline(settings.branch_step, color="grey", linestyle=":")
        panel.set(title=title, xlabel="step")
    axes[0].legend(frameon=False)
    return figure


def _draw_family(panel: Axes, family: dict[float, score_tables.ScoreTable], label: str) -> None:
    (line,) = panel.plot(list(family), [table.closed_form for table in family.values()], label=f"{label}; dots: layer")
    measured = [score_tables.evaluate(table)["balance_loss"] for table in family.values()]
    panel.plot(list(family), measured, ".", color=line.get_color())
    panel.legend(frameon=False, fontsize=8)
