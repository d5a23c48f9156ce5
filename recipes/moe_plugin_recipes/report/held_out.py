"""Charts of held-out data: every run's loss, and which experts serve which path of an evaluation."""

from collections.abc import Sequence

import numpy as np

from moe_plugin_recipes.evaluation.results import Evaluation, Measurement
from moe_plugin_recipes.report import charts
from moe_plugin_recipes.report.charts import COLOURS, Chart
from moe_plugin_recipes.report.comparison import Entry

MOST_PATHS = 12  # with a map each; the table has them all


def losses(entries: Sequence[Entry]) -> list[Chart]:
    if len(entries) < 2 or not any(entry.held_out for entry in entries):
        return []
    figure, places = charts.grid(2, 2, left=0.8)
    for axes, name, title in zip(places, ("val_loss", "loss"), ("Held-out loss", "Training loss"), strict=True):
        for entry, colour in zip(entries, COLOURS, strict=False):
            if name in entry.logged:
                charts.line(axes, *entry.logged[name], color=colour)
        charts.over_steps(axes, title)
    return [charts.finish(figure, "Cross-entropy in nats, without the balance losses.")]


def specialisation(evaluation: Evaluation) -> list[Chart]:
    if not (evaluation.paths and evaluation.overall.requested):
        return []
    layers, ratios = list(evaluation.overall.requested), _preferences(evaluation.paths)[:MOST_PATHS]
    columns, height = min(len(ratios), 3), min(3.0, 1 + 0.08 * len(layers))
    figure, places = charts.grid(len(ratios), columns, height, left=1.1, between=0.25, right=0.8, shared=True)
    for axes, path, ratio in zip(places, evaluation.paths, ratios, strict=False):
        image = charts.load_map(axes, ratio)
        axes.set(title=charts.label(path.name, 36), xlabel="expert")
    charts.name_layers(places[0], layers)
    charts.whole_numbers(places[0].xaxis)
    charts.load_bar(image, places[columns - 1])
    caption = "Each expert's load on one path over its mean load on all paths. Red experts serve that path most."
    return [charts.finish(figure, f"{caption} Grey ones had no request.")]


def favourites(evaluation: Evaluation) -> list[str]:
    """For each path, the expert that takes the largest extra share of its routes."""
    if not (evaluation.paths and evaluation.overall.requested):
        return [""] * len(evaluation.paths)
    layers, shares = list(evaluation.overall.requested), _shares(evaluation.paths)
    said = []
    for own, others in zip(shares, (shares.sum(0) - shares) / (len(shares) - 1), strict=True):
        place = layer, expert = np.unravel_index((own - others).argmax(), own.shape)
        said.append(f"{layers[layer]} expert {expert}: {own[place]:.0%} of routes, {others[place]:.0%} elsewhere")
    return said


def _shares(paths: Sequence[Measurement]) -> np.ndarray:
    """`[paths,L,N]`: each expert's share of its layer's routes."""
    counts = np.array([list(path.requested.values()) for path in paths], np.float64)
    return counts / counts.sum(2, keepdims=True)


def _preferences(paths: Sequence[Measurement]) -> np.ndarray:
    shares = _shares(paths)
    return shares / shares.mean(0)
