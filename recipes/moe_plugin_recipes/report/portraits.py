"""Charts of one run: heat maps, its traffic and its objective."""

import itertools

import numpy as np
from matplotlib.axes import Axes

from moe_plugin.diagnostics.names import TERMS
from moe_plugin_recipes.report import charts
from moe_plugin_recipes.report.charts import GREY, Chart
from moe_plugin_recipes.report.run import Run


def admission(run: Run) -> list[Chart]:
    if run.drops is None:
        return []
    figure, (experts, steps) = charts.grid(2, 2, _height(run), left=_margin(run), between=1.1, right=0.9)
    image = charts.heat_map(experts, run.drops.by_layer_and_expert, "OrRd", vmin=0)
    experts.set(title="Routes dropped, by layer and expert", xlabel="expert")
    charts.whole_numbers(experts.xaxis)
    charts.in_percent(charts.colour_bar(image, experts).ax.yaxis)
    image = charts.heat_map(steps, run.curves["drop_rate"].T, "OrRd", vmin=0, extent=_extent(run, len(run.layers)))
    charts.over_steps(steps, "Routes dropped, by layer and step", lines=False)
    charts.in_percent(charts.colour_bar(image, steps).ax.yaxis)
    charts.name_layers(experts, _names(run))
    steps.set_yticks(experts.get_yticks(), [])
    return [charts.finish(figure, "Where and when capacity dropped routes. Grey experts had no request.")]


def bottlenecks(run: Run) -> list[Chart]:
    columns = len(run.frames) // 2 if len(run.frames) in (4, 6) else len(run.frames)
    figure, places = charts.grid(
        len(run.frames), columns, _height(run), left=_margin(run), between=0.15, right=0.8, below=0.4, shared=True
    )
    for axes, frame in zip(places, run.frames, strict=True):
        image = charts.load_map(axes, frame.load)
        axes.set_title(f"Steps {frame.first:,} to {frame.last:,}")
    charts.name_layers(places[0], _names(run))
    charts.whole_numbers(places[0].xaxis)
    for axes in places[-columns:]:
        axes.set_xlabel("expert")
    charts.load_bar(image, places[-1])
    return [charts.finish(figure, "Requested load by layer and expert, over time."), _hot_spots(run)]


def _hot_spots(run: Run) -> Chart:
    ranks = max(layer.ranks for layer in run.layers)
    figure, places = charts.grid(2 + (ranks > 1), 2 + (ranks > 1), 2.1, left=_margin(run), between=1.3, right=0.8)
    layers, experts = places[:2]
    image = charts.heat_map(layers, run.curves["imbalance"].T, "YlOrRd", vmin=1, extent=_extent(run, len(run.layers)))
    charts.over_steps(layers, "Max/mean, by layer", lines=False)
    charts.name_layers(layers, _names(run))
    charts.colour_bar(image, layers)
    image = charts.load_map(experts, run.hottest_load.T, extent=_extent(run, run.hottest_load.shape[1]))
    charts.over_steps(experts, f"Load in {charts.label(run.layers[run.hottest].name)}", lines=False)
    experts.set_ylabel("expert")
    charts.whole_numbers(experts.yaxis)
    charts.load_bar(image, experts)
    caption = "Which layers are uneven, and the experts of the one that ends worst."
    if ranks == 1:
        return charts.finish(figure, f"{caption} With one expert rank there is no traffic.")
    # One layer's: a sum over layers would hide that each has another hot rank.
    layer = int(np.nan_to_num(run.over("requested_rank_imbalance", run.late)).argmax())
    size, traffic = run.layers[layer].ranks, places[2]
    routes = run.traffic[layer, :size, :size]
    image = charts.heat_map(traffic, routes / routes.mean(), "RdBu_r", vmin=0, vmax=2)
    traffic.set(title=f"Traffic in {charts.label(run.layers[layer].name)}", xlabel="destination", ylabel="source rank")
    charts.whole_numbers(traffic.xaxis)
    charts.whole_numbers(traffic.yaxis)
    charts.colour_bar(image, traffic).set_ticks([0, 0.5, 1, 1.5, 2], labels=["0", "½×", "mean", "1½×", "≥2×"])
    caption += " Traffic is the last tenth's requests over their mean, in the layer with the hottest rank."
    return charts.finish(figure, caption)


def surrogate(run: Run) -> list[Chart]:
    figure, (levels, changes, masses) = charts.grid(3, 3, 2.0, between=0.85)
    terms = {"task loss": run.curves["loss"]}
    for term in TERMS:
        if np.isfinite(weighted := run.curves[f"weighted_{term}"]).any():
            terms["z-loss" if term == "z" else f"{term} balance"] = np.nansum(weighted, 1)
    for label, name in (("multi-token prediction", "mtp_loss"), ("other", "other_loss")):
        if np.nansum(np.abs(run.curves[name])):
            terms[label] = run.curves[name]
    colours = dict(zip(terms, itertools.cycle(("#7a4fc9", "#12926b", *charts.COLOURS[3:]))))
    terms, colours = terms | {"objective": np.sum(list(terms.values()), 0)}, colours | {"objective": "black"}
    for name, values in terms.items():
        if np.isfinite(values).any():
            style = {"color": colours[name], "linewidth": 0.8 if name == "objective" else 1.4}
            charts.line(levels, run.steps, values, label=name, **style)
            since = slice(run.early[0], None)
            charts.line(changes, run.steps[since], values[since] - np.nanmean(values[run.early]), **style)
    if levels.lines:
        levels.legend()
    charts.over_steps(levels, "The objective and its terms")
    charts.over_steps(changes, "Their change since the second tenth")
    _hard_against_soft(masses, run)
    caption = (
        "Each term has its coefficient and is summed over layers. On the right is one dot an expert, in the last tenth "
        "and the layer with the lowest balance loss: a downward slope means that score and load are opposed."
    )
    return [charts.finish(figure, caption)]


def _hard_against_soft(axes: Axes, run: Run) -> None:
    layer = int(np.nan_to_num(run.over("centred_product", run.late), nan=np.inf).argmin())
    axes.axhline(1, color="#aab1bb", linewidth=0.8)
    axes.axvline(1, color="#aab1bb", linewidth=0.8)
    axes.plot(run.late_load[layer], run.late_soft[layer], "o", color=GREY, markersize=3.5, alpha=0.7)
    title = f"Score against load in {charts.label(run.layers[layer].name, 14)}"
    axes.set(title=title, xlabel="routes over the mean, N·f", ylabel="score over the mean, N·P")


def _names(run: Run) -> list[str]:
    return [layer.name for layer in run.layers]


def _height(run: Run) -> float:
    return 1.3 if len(run.layers) <= 12 else 2.2


def _margin(run: Run) -> float:
    """Room for the layers' names."""
    return max(0.7, 0.2 + 0.075 * max(len(charts.label(name)) for name in _names(run)))


def _extent(run: Run, rows: int) -> tuple[float, float, float, float]:
    return run.first_step - 1, float(run.steps[-1]), rows - 0.5, -0.5
