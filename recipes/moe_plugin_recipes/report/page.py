"""Runs and their verdicts → one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from moe_plugin_recipes.evaluation.results import Measurement, layer_metrics
from moe_plugin_recipes.report import charts, held_out, overlays, portraits
from moe_plugin_recipes.report.comparison import Entry, incomparable, written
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


def page(compared: Sequence[Entry], verdicts: Sequence[Verdict]) -> str:
    # Runs without routing go last, so that the others have the same colour in every chart.
    ordered = sorted(zip(compared, verdicts, strict=True), key=lambda pair: pair[0].routing is None)
    compared = [entry for entry, _ in ordered]
    runs = [entry.routing for entry in compared if entry.routing is not None]
    with charts.styled(), quietly():
        questions = [
            {"title": title, "answer": answer, "overlays": together(runs), "portraits": [alone(run) for run in runs]}
            for title, answer, together, alone in (_QUESTIONS if runs else ())
        ]
        entries = [_entry(*pair, colour) for pair, colour in zip(ordered, charts.COLOURS, strict=False)]
        losses = held_out.losses(compared)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"figure": _figure, "written": written}
    template = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))
    return template.render(
        everything=entries,
        entries=entries[: len(runs)],
        losses=losses,
        settings=list(dict.fromkeys(key for entry in compared for key in entry.settings)),
        incomparable=incomparable(compared),
        questions=questions,
        columns=_COLUMNS,
        layer_columns=_LAYER_COLUMNS,
        most_alarms=MOST_ALARMS,
    )


def _entry(entry: Entry, verdict: Verdict, colour: str) -> dict[str, Any]:
    shown: dict[str, Any] = {"compared": entry, "run": entry.routing, "verdict": verdict, "colour": colour, "about": ""}
    if entry.routing is not None:
        shown |= {"about": _about(entry.routing), "layers": _layer_rows(entry.routing)}
    if (evaluation := entry.evaluation) is not None:
        rows = [*zip(evaluation.paths, held_out.favourites(evaluation), strict=True), (evaluation.overall, "")]
        shown["evaluated"] = [(row, _worst_imbalance(row), favourite) for row, favourite in rows]
        shown["specialisation"] = held_out.specialisation(evaluation)
    return shown


def _worst_imbalance(row: Measurement) -> float | None:
    return max((layer_metrics(counts)["imbalance"] for counts in row.requested.values()), default=None)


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
