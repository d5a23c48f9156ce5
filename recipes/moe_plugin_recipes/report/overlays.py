"""Charts with every run in its own colour."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from moe_plugin_recipes.report import charts
from moe_plugin_recipes.report.charts import COLOURS, GREY, LINES, Chart
from moe_plugin_recipes.report.run import Run


def _total(values: np.ndarray, axis: int) -> np.ndarray:
    """Layers are timed in turn, so the mean of those measured stands for the others."""
    return np.nanmean(values, axis) * values.shape[axis]


@dataclass(frozen=True)
class Curve:
    name: str
    label: str = ""
    across: Callable[[np.ndarray, int], np.ndarray] = np.nanmean  # the layers

    def of(self, run: Run) -> tuple[np.ndarray, np.ndarray]:
        if self.name not in run.curves:
            return run.logged.get(self.name, (np.empty(0), np.empty(0)))
        values = run.curves[self.name]
        return run.steps, values if values.ndim == 1 else self.across(values, 1)


@dataclass(frozen=True)
class Panel:
    title: str
    curves: tuple[Curve, ...]
    percent: bool = False
    reference: float | None = None  # the value at perfect balance
    unless: float | None = None  # It is left out if no value differs from this.

    def shows(self, runs: Sequence[Run]) -> bool:
        values = np.concatenate([curve.of(run)[1] for run in runs for curve in self.curves])
        return bool((values[np.isfinite(values)] != self.unless).any())


def _requested_and_kept(level: str) -> tuple[Curve, ...]:
    return tuple(Curve(f"{kind}_{level}_imbalance", kind, np.nanmax) for kind in ("requested", "kept"))


def _mean_and_worst(name: str, worst: str, across: Callable[..., np.ndarray] = np.nanmax) -> tuple[Curve, ...]:
    return Curve(name, "mean"), Curve(f"{name}_worst", worst, across)


ADMISSION = (
    Panel("Max/mean over experts, worst layer", _requested_and_kept("expert"), reference=1),
    Panel("Max/mean over ranks, worst layer", _requested_and_kept("rank"), reference=1, unless=1),
    Panel("Routes dropped", (Curve("drop_rate", "all layers"), Curve("drop_rate", "worst layer", np.nanmax)), True),
    Panel(
        "Tokens that lose routes",
        (Curve("tokens_losing_any", "at least one"), Curve("tokens_losing_all", "all")),
        percent=True,
        unless=0,
    ),
    Panel("Mixture weight removed", (Curve("weight_removed"),), percent=True, unless=0),
    Panel("Receive buffer in use", _mean_and_worst("buffer_use", "fullest"), percent=True),
)
BOTTLENECKS = (
    Panel("Max/mean of a balance batch", _mean_and_worst("imbalance", "worst batch and layer"), reference=1),
    Panel("Spread of requests", (Curve("cv", "coefficient of variation"), Curve("entropy_deficit", "entropy deficit"))),
    Panel(
        "Idle experts, worst layer",
        (
            Curve("never_selected", "unselected in a batch", np.nanmax),
            Curve("starved_experts", "under a tenth of the mean", np.nanmax),
            Curve("dead_experts", "unselected in an interval", np.nanmax),
        ),
        reference=0,
    ),
    Panel(
        "Milliseconds in a forward, all layers",
        tuple(Curve(f"{name}_ms", name, _total) for name in ("expert", "dispatch", "wait")),
        reference=0,
    ),
    Panel("Tokens a second", (Curve("tokens_per_s"),), reference=0),
    Panel("Bias range, max − min", (Curve("bias_range", "mean"), Curve("bias_range", "widest", np.nanmax)), unless=0),
)
SURROGATE = (
    Panel(
        "Balance loss, unscaled",
        (Curve("balance_loss", "mean"), Curve("balance_loss", "lowest layer", np.nanmin)),
        reference=1,
    ),
    Panel("Task loss", (Curve("loss", "training"), Curve("val_loss", "held out"))),
    Panel(
        "Centred product N(f−u)·(P−u)",
        _mean_and_worst("centred_product", "lowest batch and layer", np.nanmin),
        reference=0,
    ),
    Panel("Distance from uniform", (Curve("hard_norm", "hard, ‖f−u‖"), Curve("soft_norm", "soft, ‖P−u‖")), reference=0),
    Panel("Top-K margin", (Curve("margin", "mean"), Curve("margin", "lowest layer", np.nanmin)), reference=0),
    Panel(
        "Soft mass on unselected experts",
        (Curve("never_selected_mass", "mean"), Curve("never_selected_mass", "worst layer", np.nanmax)),
        percent=True,
        unless=0,
    ),
    Panel("Merge", (Curve("sum_p2", "Σp²"), Curve("variance_ratio", "variance ratio"))),
)


def admission(runs: Sequence[Run]) -> list[Chart]:
    caption = "Requested routes are what the router asked for; kept routes are the work that ran."
    return _panels(runs, ADMISSION, caption) + _drop_shares(runs)


def bottlenecks(runs: Sequence[Run]) -> list[Chart]:
    return _panels(runs, BOTTLENECKS, "Imbalance is measured in each balance batch, so a brief hot spot shows.")


def surrogate(runs: Sequence[Run]) -> list[Chart]:
    caption = (
        "f is the share of routes that each expert gets, P its mean score, and u uniform. A balance loss below 1 means "
        "that they are opposed, not that load is even: a path that heads up and left of the cross is gerrymandering."
    )
    return _panels(runs, SURROGATE, caption, _loss_against_imbalance)


def _panels(
    runs: Sequence[Run],
    panels: Sequence[Panel],
    caption: str,
    first: Callable[[Axes, Sequence[Run]], None] | None = None,
) -> list[Chart]:
    shown = [panel for panel in panels if panel.shows(runs)]
    if not shown:
        return []
    count = len(shown) + (first is not None)
    figure, places = charts.grid(count, 2 if count in (2, 4) else 3, left=0.8)
    if first is not None:
        first(places.pop(0), runs)
    for axes, panel in zip(places, shown, strict=True):
        if panel.reference is not None or panel.percent:
            axes.axhline(panel.reference or 0, color="#aab1bb", linewidth=0.8)
        keys = []
        for curve, style in zip(panel.curves, LINES, strict=False):
            series = [curve.of(run) for run in runs]
            for (steps, values), colour in zip(series, COLOURS, strict=False):
                width = 1.4 if style == "-" else 1
                charts.line(axes, steps, values, color=colour, linestyle=style, linewidth=width)
            if curve.label and any(np.isfinite(values).any() for _, values in series):
                keys.append(Line2D([], [], color=GREY, linestyle=style, label=curve.label))
        if keys:
            axes.legend(handles=keys)
        charts.over_steps(axes, panel.title)
        if panel.percent:
            charts.in_percent(axes.yaxis)
    return [charts.finish(figure, caption)]


def _loss_against_imbalance(axes: Axes, runs: Sequence[Run]) -> None:
    axes.axvline(1, color="#aab1bb", linewidth=0.8)
    axes.plot(1, 1, "+", color="black", markersize=9, label="perfect balance")
    axes.plot([], [], "o", color=GREY, label="latest")
    for run, colour in zip(runs, COLOURS, strict=False):
        loss, imbalance = np.nanmean(run.curves["balance_loss"], 1), np.nanmax(run.curves["imbalance"], 1)
        measured = np.isfinite(loss + imbalance)
        axes.plot(loss[measured], imbalance[measured], ".-", color=colour, linewidth=0.7, markersize=3, alpha=0.6)
        axes.plot(loss[measured][-1:], imbalance[measured][-1:], "o", color=colour, markeredgecolor="white", ms=8)
    axes.set(title="Imbalance against balance loss", xlabel="mean balance loss", ylabel="worst layer's max/mean")
    axes.locator_params(axis="x", nbins=5)
    axes.grid(True)
    axes.legend()


def _drop_shares(runs: Sequence[Run]) -> list[Chart]:
    if not any(run.drops for run in runs):
        return []
    figure, (experts, sources, places) = charts.grid(3, left=0.8)
    for run, colour in zip(runs, COLOURS, strict=False):
        if run.drops:
            for axes, rates in ((experts, run.drops.by_expert), (sources, run.drops.by_source)):
                axes.stairs(rates, np.arange(len(rates) + 1) - 0.5, color=colour, linewidth=1.4, baseline=None)
            edges = np.linspace(0, 1, len(run.drops.by_place) + 1)
            places.stairs(run.drops.by_place, edges, color=colour, linewidth=1.4, baseline=None)
    experts.set(title="Drops by expert", xlabel="expert")
    sources.set(title="Drops by source rank", xlabel="rank in the expert group")
    places.set(title="Drops by position", xlabel="place in the sequence")
    charts.whole_numbers(experts.xaxis)
    charts.whole_numbers(sources.xaxis)
    charts.in_percent(places.xaxis)
    for axes in (experts, sources, places):
        axes.axhline(0, color="#aab1bb", linewidth=0.8)
        axes.grid(True)
        charts.in_percent(axes.yaxis)
    return [charts.finish(figure, "The share of each one's requests that was dropped, over all layers and steps.")]
