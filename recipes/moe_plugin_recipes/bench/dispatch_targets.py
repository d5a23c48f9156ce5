"""`bench --dispatch-targets`: lending, and sending each token once, as ratios. Nothing here imports PyTorch."""

import argparse
import json
import os
from dataclasses import dataclass
from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.bench.plan import Shape
from moe_plugin_recipes.bench.report import aligned
from moe_plugin_recipes.bench.targets import MET, MISSED, UNRESOLVED
from moe_plugin_recipes.bench.workers import Team, Workers

_WORKER = "moe_plugin_recipes.bench.dispatch_cases"


@dataclass(frozen=True)
class Part:
    name: str
    ranks: int | None  # None for those that torchrun started
    shape: Shape
    tokens: int
    targets: dict[str, tuple[str, str, float] | tuple[str]]  # a figure's key → what it is, and any bound


PARTS = {
    part.name: part
    for part in (
        Part(
            "lending",
            2,
            Shape("256,512,0,16,4", 256, 512, 0, 16, 4),
            2048,
            {
                "dropless_skew": ("skewed over uniform routing's time, without lending",),
                "lending_skew": ("the same, lending at a factor of 1", "at most", 1.15),
                "stock": ("skewed: time with Megatron's alltoall over ours", "at least", 1.5),
                "idle": ("uniform, factor 1.1: time with lending on over off", "at most", 1.02),
                "fullest": ("collapsed routing: the fullest rank's rows over the budget", "at most", 1),
            },
        ),
        Part(
            "bytes",
            8,
            Shape("1024,8,0,128,8", 1024, 8, 0, 128, 8),
            256,
            {"bytes": ("bytes over Megatron's", "at most", 0.70)},
        ),
        Part(
            "hosts",
            None,
            Shape("1024,64,0,128,8", 1024, 64, 0, 128, 8),
            512,
            {
                "bytes": ("bytes between two hosts over Megatron's", "at most", 0.28),
                "stock": ("Megatron's time over ours, if the link is the bottleneck", "at least", 2.5),
            },
        ),
    )
}


@dataclass(frozen=True)
class Request:
    part: Part
    shape: Shape
    tokens: int
    dtype: str | None
    samples: int


def bench_dispatch_targets(arguments: argparse.Namespace, launched: int) -> int:
    """`launched` is the number of ranks that torchrun has started, or 1."""
    names = arguments.dispatch_targets or (["hosts"] if launched > 1 else ["lending", "bytes"])
    if "hosts" in names and (launched == 1 or Team.launched().on_node * 2 != launched):
        raise ConfigError("--dispatch-targets hosts needs two hosts; start it on each with torchrun --nnodes 2.")
    if len(arguments.shape or ()) > 1 or len(arguments.tokens or ()) > 1:
        raise ConfigError("--dispatch-targets takes one --shape and one count of --tokens; run it once for each.")
    teams = {name: Team.launched() if launched > 1 else Team.of(PARTS[name].ranks or 1) for name in names}
    rows: list[dict[str, Any]] = []
    for name, team in teams.items():
        part = PARTS[name]
        (shape,), (tokens,) = arguments.shape or [part.shape], arguments.tokens or [part.tokens]
        if shape.num_experts % team.size or (name == "lending" and not shape.can_skew):
            raise ConfigError(f"--shape {shape.name} cannot be spread over {team.size} ranks and skewed; change it.")
        with Workers(_WORKER, team, arguments.timeout or 600) as workers:
            outcome = workers.run(Request(part, shape, tokens, arguments.dtype, arguments.samples or 15))
        setting = {"part": name, "shape": shape.name, "tokens": tokens, "ranks": team.size}
        rows += [setting | _judged(outcome, key, *target) for key, target in part.targets.items()]
    leads = launched == 1 or os.environ["RANK"] == "0"
    if leads:
        print(json.dumps(rows, indent=2) if arguments.json else _table(rows))
    return int(leads and any(row["figure"] is None for row in rows))


def _judged(outcome: dict[str, Any], key: str, target: str, relation: str = "", bound: float = 0) -> dict[str, Any]:
    row = {"target": target, "bound": f"{relation} {bound:g}" * bool(relation), "device": outcome.get("device")}
    if key not in outcome:
        return row | {"figure": None, "quartiles": None, "verdict": f"failed: {outcome['failed']}"}
    low, figure, high = outcome[key]
    holds = {value <= bound if relation == "at most" else value >= bound for value in (low, figure, high)}
    verdict = UNRESOLVED if len(holds) > 1 else MET if True in holds else MISSED
    return row | {"figure": figure, "quartiles": [low, high], "verdict": verdict * bool(relation)}


def _table(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        low, high = row["quartiles"] or (0, 0)
        figure, spread = "" if row["figure"] is None else f"{row['figure']:.3f}", f"{low:.3f} to {high:.3f}"
        return [row["target"], figure, spread * (low != high), row["bound"], row["verdict"]]

    blocks = []
    for part in dict.fromkeys(row["part"] for row in rows):
        first, *_ = chosen = [row for row in rows if row["part"] == part]
        lines = [["", "ratio", "quartiles", "target", ""], *map(cells, chosen)]
        title = f"{part}: shape {first['shape']}, {first['tokens']} tokens, {first['ranks']} ranks, {first['device']}"
        blocks.append(f"{title}\n{aligned([list(column) for column in zip(*lines, strict=True)])}")
    return "\n\n".join(blocks)
