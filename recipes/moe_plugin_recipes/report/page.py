"""Runs and their verdicts → one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from moe_plugin_recipes.report import charts, overlays, portraits
from moe_plugin_recipes.report.history import quietly
from moe_plugin_recipes.report.run import Run
from moe_plugin_recipes.report.verdict import Verdict

MOST_ALARMS = 200
_QUESTIONS = (
    ("What did the router request, and what did capacity admit?", "admitted", overlays.admission, portraits.admission),
    ("Which experts or ranks became bottlenecks?", "bottlenecks", overlays.bottlenecks, portraits.bottlenecks),
    ("Did balance improve, or only the surrogate?", "balance", overlays.surrogate, portraits.surrogate),
)
# A heading and a format for each figure.
_COLUMNS = {
    "loss": ("Task loss", ".3f"),
    "balance_loss": ("Balance loss", ".3f"),
    "imbalance": ("Expert max/mean", ".2f"),
    "requested_rank_imbalance": ("Rank max/mean", ".2f"),
    "drop_rate": ("Dropped", ".2%"),
    "starved_experts": ("Starved experts", ".1f"),
}
_LAYER_COLUMNS = {name: column for name, column in _COLUMNS.items() if name != "loss"} | {
    "margin": ("Margin", ".2g"),
    "bias_range": ("Bias range", ".3g"),
    "bias_drift": ("Bias drift", ".2g"),
}


def page(runs: Sequence[Run], verdicts: Sequence[Verdict]) -> str:
    with charts.styled(), quietly():
        questions = [
            {"title": title, "answer": answer, "overlays": together(runs), "portraits": [alone(run) for run in runs]}
            for title, answer, together, alone in _QUESTIONS
        ]
    entries = [
        {"run": run, "verdict": verdict, "colour": colour, "about": _about(run), "layers": _layer_rows(run)}
        for run, verdict, colour in zip(runs, verdicts, charts.COLOURS, strict=False)
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["figure"] = _figure
    template = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))
    return template.render(
        entries=entries, questions=questions, columns=_COLUMNS, layer_columns=_LAYER_COLUMNS, most_alarms=MOST_ALARMS
    )


def _about(run: Run) -> str:
    def each(values: Any) -> str:
        return " or ".join(dict.fromkeys(map(str, values)))

    layers = run.layers
    capacity = each(
        x.policy if x.factor is None or x.policy == "dropless" else f"{x.policy} ×{x.factor:g}" for x in layers
    )
    return (
        f"steps {run.first_step:,} to {run.steps[-1]:,} · {len(layers)} × {each(x.num_experts for x in layers)} "
        f"experts, top-{each(x.top_k for x in layers)} · expert ranks: {each(x.ranks for x in layers)} · capacity: "
        f"{capacity} · scope: {each(x.scope for x in layers)}"
    )


def _layer_rows(run: Run) -> list[tuple[str, dict[str, float]]]:
    late = {name: run.over(name, run.late) for name in _LAYER_COLUMNS}
    return [(x.name, {name: float(late[name][row]) for name in late}) for row, x in enumerate(run.layers)]


def _figure(value: float | None, spec: str) -> str:
    return "–" if value is None or not math.isfinite(value) else format(value, spec)
