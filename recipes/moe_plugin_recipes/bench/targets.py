"""The project's speed and memory targets, and whether a run's figures meet them. Nothing here imports PyTorch."""

import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

from moe_plugin_recipes.bench.plan import FLOOR, OURS, STOCK, TARGET_TOKENS

Row = dict[str, Any]
Target = dict[str, Any]  # its name, its bound, the figure and the verdict

# On an H100 or H200 in bf16: the most time over the floor's, and the least speed over Transformer Engine's.
TABLE = {"olmo": (1.10, 1.25), "fine": (1.20, 1.5), "finest": (1.35, 2.0)}
HELD_OVER_LEAST = 1.10
SKEWED_OVER_BALANCED = 1.10
STEP_RECIPE, STEP_SPEED = "olmo-small", 1.2
MONITOR_SHARE = 0.02
MET, MISSED, UNMEASURED = "met", "MISSED", "not measured"
FLOOR_GOVERNS, UNRESOLVED = "beyond the floor", "within the noise"

_HOLDS = {"at most": operator.le, "under": operator.lt, "at least": operator.ge, "over": operator.gt}
_OTHER_PEERS = ("grouped_mm", "liger", "sonicmoe")
_BALANCED = ("uniform", "router")
_WORKLOAD = ("kind", "shape", "tokens", "routing", "main_grad")


def targets(row: Row, rows: list[Row]) -> list[Target]:
    """Those that apply to `row`, which is one of `rows`."""
    if row["contender"] != OURS or row["kind"] == "dispatcher":
        return []
    return list((_of_step if row["kind"] == "step" else _of_layer)(row, rows))


def _of_layer(row: Row, rows: list[Row]) -> Iterator[Target]:
    def ours(**changes: Any) -> Row | None:
        return _beside(row | changes, rows).get(OURS)

    others = _beside(row, rows)
    stock = _fastest(other for name, other in others.items() if name.startswith(STOCK))
    if row["routing"] in _BALANCED and not row["gpus"] and stock:
        yield _ratio("speed over Megatron on a CPU", stock, row, "at least", 1)
    if row["routing"] in _BALANCED and _on_hopper(row) and row["shape"] in TABLE and row["tokens"] == TARGET_TOKENS:
        yield from _of_table(row, others)
    if row["routing"] == "skewed" and (even := ours(routing="uniform") or ours(routing="router")):
        yield _ratio(f"time over {even['routing']} routing's", row, even, "under", SKEWED_OVER_BALANCED)
    if tenth := ours(tokens=row["tokens"] / 10):
        yield _ratio("time over a tenth of the tokens'", row, tenth, "at most", 10)
        held = row["held_bytes"] and tenth["held_bytes"] and row["held_bytes"] / tenth["held_bytes"]
        yield _target("held memory over a tenth of the tokens'", held, "at most", 10)


def _of_table(row: Row, others: dict[str, Row]) -> Iterator[Target]:
    over_floor, speed = TABLE[row["shape"]]
    yield _ratio("time over the floor", row, others.get(FLOOR), "at most", over_floor)
    engine = _fastest(filter(_has_engine, others.values()))
    target = _ratio("speed over Megatron with Transformer Engine", engine, row, "at least", speed)
    impossible = engine and FLOOR in others and engine["ms"] / speed < others[FLOOR]["ms"]
    yield target | ({"verdict": FLOOR_GOVERNS} if impossible and target["verdict"] == MISSED else {})
    peer = _fastest(others[name] for name in _OTHER_PEERS if name in others)
    target = _ratio("speed over the fastest other peer", peer, row, "over", 1)
    if target["verdict"] == MET and (absent := [name for name in _OTHER_PEERS if name not in others]):
        target["verdict"] = f"{UNMEASURED} against {', '.join(absent)}"
    yield target
    yield _target("held memory over the least", row["held_over_least"], "at most", HELD_OVER_LEAST)
    yield _target("host waits", row["host_waits"], "at most", 0)


def _of_step(row: Row, rows: list[Row]) -> Iterator[Target]:
    if _on_hopper(row) and row["shape"] == STEP_RECIPE:
        stock = _beside(row, rows).get(STOCK)
        engine = stock if stock and _has_engine(stock) else None
        yield _ratio("speed over Megatron with Transformer Engine", engine, row, "at least", STEP_SPEED)
    share, error = row["monitor_share"], row["monitor_share_error"]
    target = _target("the monitor's share of a step", share, "under", MONITOR_SHARE)
    yield target | ({"verdict": UNRESOLVED} if error is None or abs(share - MONITOR_SHARE) < 2 * error else {})


def _target(name: str, figure: float | None, relation: str, bound: float) -> Target:
    verdict = UNMEASURED if figure is None else MET if _HOLDS[relation](figure, bound) else MISSED
    return {"target": name, "bound": f"{relation} {bound:g}", "figure": figure, "verdict": verdict}


def _ratio(name: str, above: Row | None, below: Row | None, relation: str, bound: float) -> Target:
    """Of two median times. It is unresolved if their samples' ranges allow either verdict."""
    if not (above and below):
        return _target(name, None, relation, bound)
    ends = {_HOLDS[relation](above[a] / below[b], bound) for a, b in (("ms_min", "ms_max"), ("ms_max", "ms_min"))}
    target = _target(name, above["ms"] / below["ms"], relation, bound)
    return target | ({"verdict": UNRESOLVED} if len(ends) > 1 else {})


def _fastest(rows: Iterable[Row]) -> Row | None:
    return min(rows, key=operator.itemgetter("ms"), default=None)


def _beside(row: Row, rows: list[Row]) -> dict[str, Row]:
    """Each contender on the same workload."""
    return {other["contender"]: other for other in rows if all(other[key] == row[key] for key in _WORKLOAD)}


def _on_hopper(row: Row) -> bool:
    return row["dtype"] == "bf16" and re.search(r"\bG?H[12]00", row["device"]) is not None


def _has_engine(row: Row) -> bool:
    return row["variant"].startswith("Transformer Engine")
