"""The layout that the studies' figures share. Without pyplot, they need no display and leave no global state."""

import statistics
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moe_plugin_recipes.study.results import BySeed


def panels(title: str, rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(10, 3.6 * columns), 3.1 * rows + 0.3), dpi=80, layout="constrained")
    figure.suptitle(title)
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(rows * columns)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def compare_arms(title: str, arms: Mapping[str, BySeed], metrics: Mapping[str, str]) -> Figure:
    """One panel for each of `metrics` (name → label), with a dot for each seed and a stroke at each arm's mean."""
    figure, axes = panels(f"{title} (dots: seeds; strokes: means)", 1, len(metrics))
    for panel, (metric, label) in zip(axes, metrics.items(), strict=True):
        for place, arm in enumerate(arms.values()):
            panel.plot(arm[metric], [place] * len(arm[metric]), "o", color=f"C{place}", alpha=0.6)
            panel.plot(statistics.fmean(arm[metric]), place, "k|", markersize=16)
        panel.set_yticks(range(len(arms)), list(arms) if panel is axes[0] else [""] * len(arms))
        panel.set(xlabel=label, ylim=(len(arms) - 0.5, -0.5))
        panel.locator_params(axis="x", nbins=5)
        panel.grid(axis="y", alpha=0.3)
    return figure
