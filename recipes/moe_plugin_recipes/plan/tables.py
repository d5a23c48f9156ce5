"""A forecast or a replay → text."""

from collections.abc import Iterable, Sequence
from typing import Any


def forecast_text(plan: dict[str, Any]) -> str:
    layout, parameters, flops, capacity = (plan[key] for key in ("layout", "parameters", "flops", "capacity"))
    kinds = ("replicas", "tensor", "context", "pipeline", "virtual_pipeline", "expert", "expert_tensor")
    spread = "".join(f", {kind} {layout[kind]}" for kind in kinds if layout[kind] > 1)
    limit = "no budget"
    if capacity["budget"] is not None:
        limit = f"factor {capacity['factor']:g}, a budget of {capacity['budget']:,} rows"
        limit += ", overflow lent" * (capacity["overflow"] == "lend")
    summary = {
        "Layout": f"{_some(layout['ranks'], layout['device'].upper() + ' rank')} on {_some(layout['nodes'], 'node')}"
        f"{spread}; {layout['precision']}; microbatches a step: {layout['microbatches']}",
        "Parameters": f"{_count(parameters['total'])}, of which {_count(parameters['active'])} active; "
        f"{_count(parameters['routed_experts'])} in routed experts, {_count(parameters['embeddings'])} in embeddings",
        "Active FLOPs": f"{flops['forward_per_token']:.3g} a token forward, {flops['training_per_token']:.3g} with "
        f"backward; {flops['step']:.3g} a step, {flops['run']:.3g} the run",
        "Capacity": f"{capacity['policy']}, {limit}; a rank requests {capacity['routes']:,} routes, and at most "
        f"{capacity['reserved_rows']:,} reach one",
        "Dispatcher": f"{plan['dispatcher']['name']}: {plan['dispatcher']['reason']}",
    }
    parts = ["weights", "gradients", "optimizer", "activations", "workspace", "peer_memory"]
    parts += ["spare_slots"] * (capacity["overflow"] == "lend") + ["total", "worst_total", "host_save"]
    memory = _table(
        ["stage", "parameters", *(part.replace("_", " ") for part in parts)],
        ([str(s["stage"]), _count(s["parameters"]), *(_size(s[part]) for part in parts)] for s in plan["memory"]),
    )
    columns = {
        "memory_bytes": "rank memory",
        "worst_memory_bytes": "worst",
        "buffer_bytes": "buffer",
        "worst_buffer_bytes": "worst",
        "peer_memory_bytes": "peer memory",
        "link_bytes": "a link",
        "worst_link_bytes": "worst",
        "rank_step_bytes": "sent a step",
        "off_node_step_bytes": "off node",
    }
    usable = [row for row in plan["dispatchers"] if row["usable"]]
    dispatchers = _table(
        ["dispatcher", *columns.values()],
        ([row["dispatcher"], *(_size(row[key]) for key in columns)] for row in usable),
    )
    notes = [*plan["notes"], *["rowwise is left out: the expert group spans nodes."] * (usable != plan["dispatchers"])]
    return "\n\n".join(
        [
            "\n".join(f"{name:<14}{text}" for name, text in summary.items()),
            f"Tensors on a rank at the peak of a step; leave room for the allocator and NCCL\n{memory}",
            f"Buffers and links are for one layer and microbatch, forward and backward\n{dispatchers}",
            "\n".join(["Figures are for balanced routing; worst is for the least favourable routing.", *notes]),
        ]
    )


def replay_text(plan: dict[str, Any]) -> str:
    logged, (first, last) = plan["logged"], plan["logged"]["steps"]
    agreement = "Replaying its own policy gives the same counts."
    if differing := logged["differing_dispatches"]:
        agreement = f"Replaying its own policy gives {_share(logged['replayed_drop_rate'])}: {differing:,} DIFFER."
    opening = [
        f"Replayed {plan['dispatches']:,} of {plan['recorded_dispatches']:,} sampled dispatches from steps {first:,} "
        f"to {last:,}.",
        f"The run dropped {_share(logged['drop_rate'])} of their routes, and "
        f"{_share(logged['unsampled_drop_rate'])} of all routes in those steps. {agreement}",
    ]
    header = ["policy", "order", "factor", "rows", "buffer use", "dropped", "dispatches hit"]
    header += ["worst dispatch", "layer", "source", "expert"]

    def line(row: dict[str, Any]) -> list[str]:
        setting = ["", ""] if row["factor"] is None else [row["order"], f"{row['factor']:g}"]
        shares = [row[key] for key in ("buffer_use", "drop_rate", "dispatches_dropping", "worst_dispatch")]
        shares += [max(rate or 0 for rate in row["by_layer"]), max(row["by_source"]), row["worst_expert"]]
        return [row["policy"] + " *" * row["own"], *setting, f"{row['rows']:,}", *map(_share, shares)]

    smallest = [
        f"  {row['policy']}: {row['factor']:g} reserves {row['rows']:,} rows and drops {_share(row['drop_rate'])}"
        if row["factor"]
        else f"  {row['policy']}: no factor is enough"
        for row in plan["smallest"]
    ]
    heading = [f"Smallest factor that drops at most {_share(plan['target'])}"] if smallest else []
    legend = "* is the run's own. The last four columns are the highest drop rate of any one of each."
    return "\n\n".join(
        [
            "\n".join(opening),
            _table(header, map(line, plan["settings"])) + "\n" + legend,
            *([_lending_text(plan["lending"])] if plan["lending"] else []),
            "\n".join([*heading, *smallest, *plan["notes"]]),
        ]
    ).rstrip()


def _lending_text(lending: dict[str, Any]) -> str:
    def line(row: dict[str, Any]) -> list[str]:
        counts = [f"{row[key]:.3g}" for key in ("expert_copies", "copies_across_nodes", "executed_rank_imbalance")]
        times = [row["time_saved"], row["time_copying"], row["time_saved"] - row["time_copying"]]
        factor = f"{row['factor']:g}" + " *" * row["own"]
        percents = [f"{share:.1%}" for share in times]
        return [factor, f"{row['rows']:,}", _share(row["lent_routes"]), *counts, *percents]

    (near, far), rows = lending["link_speeds"], lending["factors"]
    header = ["factor", "rows", "lent", "copies", "across nodes", "max/mean", "saved", "copying", "net"]
    return (
        f"With capacity.overflow=lend nothing drops. Without it, the ranks' max/mean is "
        f"{rows[0]['requested_rank_imbalance']:.3g}.\n{_table(header, map(line, rows))}\n"
        "The last three are shares of the experts' dropless time, if no copy is hidden behind other work.\n"
        f"They assume {lending['tflops']:g} TFLOP/s, {near:g} GB/s within nodes of {lending['ranks_per_node']} ranks, "
        f"and {far:g} GB/s between them."
    )


def _share(value: float | None) -> str:
    return "an unknown share" if value is None else f"{100 * value:.3g}%" if value else "0"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _count(value: float) -> str:
    return _scaled(value, 1000, ("", "k", "M", "B", "T"))


def _size(value: float) -> str:
    return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB", "TiB")) if value else "0"


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = max(power for power in range(len(units)) if not power or value >= base**power)
    value /= base**power
    return f"{value:,.{0 if not power or value >= 100 else 1 if value >= 10 else 2}f} {units[power]}".rstrip()
