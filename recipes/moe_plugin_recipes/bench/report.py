"""Outcomes → JSON rows → tables.

`moe-plugin bench --json` prints a list of the timed cases, whose `kind` is `layer`, `step` or `dispatcher`. These are
the columns and their JSON keys. A dash, or `null`, was not measured.

- ms, min, max (`ms`, `ms_min`, `ms_max`): the median and range over `--samples`, after warm-up. It is wall time, or on
  one CPU rank the CPU time of one thread. On a GPU a sample is the mean of about 0.1 s of steps.
- TFLOP/s (`tflops`): of the experts' products, for each rank. The router's do not count.
- /floor, /megatron, /ours (`over_floor`, `over_megatron`, `over_ours`): time over theirs in the same run.
- held (`held_bytes`): the memory that forward leaves allocated, its output included.
- /least (`held_over_least`): that over the input and the pre-activations, the least that repeats no product.
- peak (`peak_bytes`): a layer's most memory above the weights, the input and any `main_grad`. For training steps, the
  most while the model is built and takes two steps, weights and optimizer state included.
- launches (`kernel_launches`): kernels, copies and fills in a GPU trace, taken after all timing.
- waits (`host_waits`): calls in that trace that block the host until the GPU catches up.
- error (`error`): the largest relative error of a whole tensor in the check.
- tokens/s (`tokens_per_s`): of a training step without the monitor, and without reading data.
- monitor, ± (`monitor_share`, `monitor_share_error`): the time that the monitor adds over a logging interval, files
  included, as a share, and its standard error.
- sent (`bytes_sent`): to other ranks in a step, counts and route weights included; the mean over ranks.
- buffer (`buffer_bytes`): the largest tensor that one exchange fills, on any rank.
- peer (`peer_memory_bytes`): a rank's memory that the others read. All layers share it.
- dropped (`dropped`): the share of routes that the capacity drops. The layer does that much less work.

`moe-plugin`'s row has a verdict for each of its `targets`. Besides `met` and `MISSED`, it is `not measured` if a figure
or a peer is lacking, and `beyond the floor` if Megatron is so fast that the target would need a time below the floor's.
It is `within the noise` if the samples' ranges, or two standard errors, allow either verdict.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

from moe_plugin_recipes.bench.plan import FLOOR, OURS, STOCK, Case, Settings, StepCase
from moe_plugin_recipes.bench.targets import Row, targets
from moe_plugin_recipes.bench.workers import Outcome

Outcomes = dict[Case | StepCase, Outcome]

_OPTIONAL = ("error", "held_bytes", "peak_bytes", "kernel_launches", "host_waits")
_TRAFFIC = ("bytes_sent", "buffer_bytes", "peer_memory_bytes")


def _mib(size: int) -> str:
    return f"{size / 2**20:.{3 if size < 2**24 else 0}f}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "ms": ("ms", "{:.2f}".format),
    "ms_min": ("min", "{:.2f}".format),
    "ms_max": ("max", "{:.2f}".format),
    "tflops": ("TFLOP/s", "{:.3g}".format),
    "tokens_per_s": ("tokens/s", "{:,.0f}".format),
    "over_floor": ("/floor", "{:.2f}".format),
    "over_megatron": ("/megatron", "{:.2f}".format),
    "over_ours": ("/ours", "{:.2f}".format),
    "monitor_share": ("monitor", "{:+.1%}".format),
    "monitor_share_error": ("±", "{:.1%}".format),
    "bytes_sent": ("sent MiB", _mib),
    "buffer_bytes": ("buffer MiB", _mib),
    "peer_memory_bytes": ("peer MiB", _mib),
    "dropped": ("dropped", "{:.1%}".format),
    "held_bytes": ("held MiB", _mib),
    "held_over_least": ("/least", "{:.2f}".format),
    "peak_bytes": ("peak MiB", _mib),
    "kernel_launches": ("launches", str),
    "host_waits": ("waits", str),
    "error": ("error", "{:.0e}".format),
}


def rows(outcomes: Outcomes, settings: Settings) -> list[Row]:
    """One for each case that was timed."""
    found = []
    for case, outcome in outcomes.items():
        if "ms" not in outcome:
            continue
        baselines = {name: dataclasses.replace(case, contender=name) for name in (FLOOR, STOCK, OURS)}
        if isinstance(case, StepCase):
            row = {"shape": case.source, "kind": "step", "dtype": case.recipe.train.precision, "main_grad": True}
            row |= outcome
            del baselines[FLOOR]
        else:
            row = _layer_row(case, outcome, settings)
            baselines = {STOCK: Case(case.workload, STOCK, "alltoall")} if case.dispatcher else baselines
        for name, baseline in baselines.items():
            theirs = outcomes.get(baseline, {}).get("ms")
            row[f"over_{'ours' if name == OURS else name}"] = theirs and outcome["ms"] / theirs
        row |= {"contender": case.contender, "label": case.name, "samples": settings.samples}
        found.append(row | {"caveat": _caveat(outcome["ranks"], outcome["gpus"])})
    return [row | {"targets": targets(row, found)} for row in found]


def _layer_row(case: Case, outcome: Outcome, settings: Settings) -> Row:
    load, sizes = case.workload, dataclasses.asdict(case.workload.shape)
    del sizes["activation"]
    row = {"shape": sizes.pop("name"), "kind": "dispatcher" if case.dispatcher else "layer", "sizes": sizes}
    row |= {"tokens": load.tokens, "routing": load.routing, "dtype": settings.dtype, "main_grad": load.main_grad}
    if load.routing == "recorded" and settings.recorded:
        row["recorded"] = settings.recorded.label(load.shape.num_experts)
    row |= outcome | {key: outcome.get(key) for key in _OPTIONAL}
    if case.dispatcher:
        row |= {"dispatcher": case.dispatcher, "capacity": case.capacity}
        return row | {key: outcome.get(key) for key in _TRAFFIC}
    row.pop("dropped", None)
    least = load.shape.least_held(load.tokens) * (2 if settings.dtype == "bf16" else 4)
    # What forward holds includes its output and not its input, and those have one size.
    return row | {"held_over_least": row["held_bytes"] and row["held_bytes"] / least}


def tables(found: list[Row]) -> str:
    groups: dict[str, list[Row]] = {}
    for row in found:
        groups.setdefault(_title(row), []).append(row)
    blocks = ["\n".join([title, _table(group), *_verdicts(group)]) for title, group in groups.items()]
    verdicts = Counter(target["verdict"] for row in found for target in row["targets"])
    notes = ["Targets: " + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())] if verdicts else []
    notes += [row["caveat"] for row in found if row["caveat"]]
    notes += [f"{row['device']}; " + ", ".join(map(" ".join, row["versions"].items())) for row in found]
    notes += [f"{name}={value}" for row in found for name, value in row["env"].items()]
    return "\n\n".join([*blocks, "\n".join(dict.fromkeys(notes))])


def absences(outcomes: Outcomes) -> list[str]:
    lines = []
    for case, outcome in outcomes.items():
        if "missing" in outcome:
            lines.append(f"missing: {case.name}: {outcome['missing']}")
        lines += [
            f"{kind}: {case.name} ({case.workload}): {outcome[kind]}"
            for kind in ("failed", "skipped", "uncounted")
            if kind in outcome
        ]
    return list(dict.fromkeys(lines))


def progress(case: Case | StepCase, outcome: Outcome) -> str:
    result = f"{outcome['ms']:.2f} ms" if "ms" in outcome else outcome.get("failed", "missing")
    return f"{case.workload}: {case.name}: {result}"


def _verdicts(group: list[Row]) -> list[str]:
    return [
        f"  target: {target['target']}, {target['bound']}: "
        + ("" if target["figure"] is None else f"{target['figure']:.3g}, ")
        + target["verdict"]
        for row in group
        for target in row["targets"]
    ]


def _caveat(ranks: int, gpus: int) -> str | None:
    if ranks == 1:
        return None if gpus else "Times on a CPU say nothing about a GPU."
    if gpus == ranks:
        return None
    source = f"{ranks} ranks that share {gpus} GPU{'s' * (gpus > 1)}" if gpus else "CPU ranks"
    return f"Dispatcher times come from {source}, and say nothing about ranks with a GPU each."


def _title(row: Row) -> str:
    if row["kind"] == "step":
        work = f"a training step of {row['tokens']} tokens, {row['dtype']}, vocabulary {row['vocabulary']}"
        return f"{row['shape']}: {work}, the router's own routing in {row['routing']}"
    sizes = "H {hidden_size}, width {expert_width}, shared {shared_width}, top {top_k} of {num_experts}"
    tokens = f"{row['tokens']} tokens" + (f" on each of {row['ranks']} ranks" if row["ranks"] > 1 else "")
    precision = row["dtype"] + (" with fp32 main_grad" if row["main_grad"] else "")
    routing = f"{row['routing']} routing (max/mean {row['imbalance']:.2f})"
    routing += f" from {row['recorded']}" if "recorded" in row else ""
    return f"{row['shape']} ({sizes.format(**row['sizes'])}): {tokens}, {precision}, {routing}"


def _table(group: list[Row]) -> str:
    columns = [["contender", *(row["label"] for row in group)]]
    for key, (heading, show) in _COLUMNS.items():
        if any(key in row for row in group):
            columns.append([heading, *("-" if row.get(key) is None else show(row[key]) for row in group)])
    # Each contender's training takes its own routes.
    loads = ", max/mean {imbalance:.2f}" if group[0]["kind"] == "step" else ""
    variants = ["run as", *(row["variant"] + loads.format(**row) for row in group)]
    return aligned([*columns, variants])


def aligned(columns: list[list[str]], left: int = 1) -> str:
    """The first `left` columns and the last are text, and those between them figures."""
    padded = [
        [(cell.ljust if place < left else cell.rjust)(max(map(len, column))) for cell in column]
        for place, column in enumerate(columns[:-1])
    ]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, columns[-1], strict=True))
