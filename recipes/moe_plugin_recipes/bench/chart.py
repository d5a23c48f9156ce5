"""Each contender's throughput as bars, a panel for each workload."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moe_plugin_recipes.bench.plan import FLOOR, OURS, PEERS, STOCK
from moe_plugin_recipes.bench.targets import Row

_COLOURS = {FLOOR: "#b8b8b8", OURS: "#c2185b"} | {name: f"C{i}" for i, name in enumerate((STOCK, *PEERS))}


def chart(rows: list[Row]) -> Figure | None:
    """Of the layer's workloads on which `rows` compare anything."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row["kind"] == "layer":
            title = f"{row['tokens']:,} tokens, {row['routing']} routing" + ", fp32 main_grad" * row["main_grad"]
            groups.setdefault(title, []).append(row)
    groups = {title: group for title, group in groups.items() if len({row["contender"] for row in group}) > 1}
    if not groups:
        return None
    columns, first = min(2, len(groups)), next(iter(groups.values()))[0]
    lines = -(-len(groups) // columns)
    figure = Figure(figsize=(max(9, 6 * columns), 2.8 * lines + 1.2), dpi=100, layout="constrained")
    heading = f"One MoE layer, forward plus backward, in {first['dtype']} on {first['device']}; higher is faster"
    figure.suptitle("\n".join(filter(None, [heading, first["caveat"]])))
    for place, (title, group) in enumerate(groups.items()):
        _draw(figure.add_subplot(lines, columns, place + 1), title, group)
    entries: dict[Any, Any] = {bars.get_label(): bars for panel in figure.axes for bars in panel.containers}
    figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw(panel: Axes, title: str, rows: list[Row]) -> None:
    shapes = {row["shape"]: f"{row['shape']}\nmax/mean {row['imbalance']:.1f}" for row in rows}
    names = [name for name in _COLOURS if any(row["contender"] == name for row in rows)]
    width = 0.85 / len(names)
    for index, name in enumerate(names):
        own = [row for row in rows if row["contender"] == name]
        places = [list(shapes).index(row["shape"]) + (index - (len(names) - 1) / 2) * width for row in own]
        label = f"{name} ({own[0]['variant']})"
        panel.bar(places, [row["tflops"] for row in own], 0.92 * width, color=_COLOURS[name], label=label)
        slowest, fastest = ([row["tflops"] * row["ms"] / row[key] for row in own] for key in ("ms_max", "ms_min"))
        panel.vlines(places, slowest, fastest, "black", linewidth=0.8)
    panel.set_xticks(range(len(shapes)), list(shapes.values()))
    panel.set(title=title, ylabel="TFLOP/s")
    panel.spines[["top", "right"]].set_visible(False)
