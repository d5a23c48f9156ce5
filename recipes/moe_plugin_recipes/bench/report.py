"""Outcomes → JSON rows → tables."""

import dataclasses
from collections.abc import Callable
from typing import Any

from moe_plugin_recipes.bench.plan import FLOOR, STOCK, Case, Settings
from moe_plugin_recipes.bench.workers import Outcome

Row = dict[str, Any]

_OPTIONAL = ("error", "held_bytes", "peak_bytes", "kernel_launches", "host_waits")
_TRAFFIC = ("bytes_sent", "buffer_bytes", "peer_memory_bytes")


def _mib(size: int) -> str:
    return f"{size / 2**20:.{3 if size < 2**24 else 0}f}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "ms": ("ms", "{:.2f}".format),
    "ms_min": ("min", "{:.2f}".format),
    "ms_max": ("max", "{:.2f}".format),
    "tflops": ("TFLOP/s", "{:.3g}".format),
    "over_floor": ("/floor", "{:.2f}".format),
    "over_megatron": ("/megatron", "{:.2f}".format),
    "bytes_sent": ("sent MiB", _mib),
    "buffer_bytes": ("buffer MiB", _mib),
    "peer_memory_bytes": ("peer MiB", _mib),
    "dropped": ("dropped", "{:.1%}".format),
    "held_bytes": ("held MiB", _mib),
    "peak_bytes": ("peak MiB", _mib),
    "kernel_launches": ("launches", str),
    "host_waits": ("waits", str),
    "error": ("error", "{:.0e}".format),
}


def rows(outcomes: dict[Case, Outcome], settings: Settings) -> list[Row]:
    """One for each case that was timed."""
    found = []
    for case, outcome in outcomes.items():
        if "ms" not in outcome:
            continue
        sizes = dataclasses.asdict(case.shape)
        row = {"shape": sizes.pop("name"), "contender": case.contender, "label": case.name, "sizes": sizes}
        row |= {"tokens": case.tokens, "routing": case.routing, "dtype": settings.dtype}
        row |= {"main_grad": settings.main_grad, "samples": settings.samples}
        row |= outcome | {key: outcome.get(key) for key in _OPTIONAL}
        if case.dispatcher:
            row |= {"dispatcher": case.dispatcher, "capacity": case.capacity}
            row |= {key: outcome.get(key) for key in _TRAFFIC}
            baselines = {STOCK: Case(case.shape, case.tokens, case.routing, STOCK, "alltoall")}
        else:
            row.pop("dropped", None)
            baselines = {name: dataclasses.replace(case, contender=name) for name in (FLOOR, STOCK)}
        for name, baseline in baselines.items():
            theirs = outcomes.get(baseline, {}).get("ms")
            row[f"over_{name}"] = theirs and outcome["ms"] / theirs
        found.append(row | {"caveat": _caveat(outcome["ranks"], outcome["gpus"])})
    return found


def tables(found: list[Row]) -> str:
    groups: dict[str, list[Row]] = {}
    for row in found:
        groups.setdefault(_title(row), []).append(row)
    blocks = [f"{title}\n{_table(group)}" for title, group in groups.items()]
    notes = [row["caveat"] for row in found if row["caveat"]]
    notes += [f"{row['device']}; " + ", ".join(map(" ".join, row["versions"].items())) for row in found]
    return "\n\n".join([*blocks, "\n".join(dict.fromkeys(notes))])


def absences(outcomes: dict[Case, Outcome]) -> list[str]:
    lines = []
    for case, outcome in outcomes.items():
        if "missing" in outcome:
            lines.append(f"missing: {case.name}: {outcome['missing']}")
        lines += [
            f"{kind}: {case.name} ({case.workload}): {outcome[kind]}"
            for kind in ("failed", "uncounted")
            if kind in outcome
        ]
    return list(dict.fromkeys(lines))


def progress(case: Case, outcome: Outcome) -> str:
    result = f"{outcome['ms']:.2f} ms" if "ms" in outcome else outcome.get("failed", "missing")
    return f"{case.workload}: {case.name}: {result}"


def _caveat(ranks: int, gpus: int) -> str | None:
    if ranks == 1:
        return None if gpus else "Times on a CPU say nothing about a GPU."
    if gpus == ranks:
        return None
    source = f"{ranks} ranks that share {gpus} GPU{'s' * (gpus > 1)}" if gpus else "CPU ranks"
    return f"Dispatcher times come from {source}, and say nothing about ranks with a GPU each."


def _title(row: Row) -> str:
    sizes = "H {hidden_size}, width {expert_width}, shared {shared_width}, top {top_k} of {num_experts}"
    tokens = f"{row['tokens']} tokens" + (f" on each of {row['ranks']} ranks" if row["ranks"] > 1 else "")
    precision = row["dtype"] + (" with fp32 main_grad" if row["main_grad"] else "")
    routing = f"{row['routing']} routing (max/mean {row['imbalance']:.2f})"
    return f"{row['shape']} ({sizes.format(**row['sizes'])}): {tokens}, {precision}, {routing}"


def _table(group: list[Row]) -> str:
    columns = [["contender", *(row["label"] for row in group)]]
    for key, (heading, show) in _COLUMNS.items():
        if any(key in row for row in group):
            columns.append([heading, *("-" if row.get(key) is None else show(row[key]) for row in group)])
    widths = [max(map(len, column)) for column in columns]
    variants = ["run as", *(row["variant"] for row in group)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), variant])
        for name, *cells, variant in zip(*columns, variants, strict=True)
    )
