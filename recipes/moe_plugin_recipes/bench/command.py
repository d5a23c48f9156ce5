"""Options → cases → workers → the report."""

import argparse
import importlib.util
import json
import os
import sys

import torch

from moe_plugin_recipes.bench import report
from moe_plugin_recipes.bench.arguments import check_shapes, launched_ranks
from moe_plugin_recipes.bench.plan import DISPATCHERS, FLOOR, OURS, PEERS, SHAPES, STOCK, Case, Job, Settings, Shape
from moe_plugin_recipes.bench.workers import Outcome, Team, Workers

_MEASURE = "moe_plugin_recipes.bench.measure"
_GPU_PACKAGES = {"megatron-op-fuser": "transformer_engine", "liger": "liger_kernel", "sonicmoe": "sonicmoe"}


def bench(arguments: argparse.Namespace) -> int:
    gpu, launched = torch.cuda.is_available(), launched_ranks()
    settings = Settings(
        device="cuda" if gpu else "cpu",
        dtype=arguments.dtype or ("bf16" if gpu else "fp32"),
        main_grad=arguments.main_grad,
        transformer_engine=not arguments.no_transformer_engine,
        full_tuning=arguments.full_tuning,
        samples=arguments.samples,
    )
    leads = launched == 1 or os.environ["RANK"] == "0"
    outcomes: dict[Case, Outcome] = {}
    batches: list[tuple[Team, list[Case]]] = []
    if arguments.dispatchers or launched > 1:
        team = Team.launched() if launched > 1 else Team.of(arguments.ranks or max(2, torch.cuda.device_count()))
        loads = _workloads(arguments, ["fine" if gpu else "olmo-mini"], 4096 if gpu else 256, team.size)
        batches.append((team, [Case(*load, *entry) for load in loads for entry in DISPATCHERS]))
    if leads and not arguments.dispatchers:
        shapes = ["olmo", "fine", "finest"] if gpu else ["olmo-mini", "fine-mini"]
        loads = _workloads(arguments, shapes, 16384 if gpu else 512, 1)
        peers = [peer for peer in PEERS if arguments.peers is None or peer in arguments.peers]
        # Peers that may tune for minutes come last, each in a process of its own.
        first = [FLOOR, OURS, STOCK, *(peer for peer in peers if peer not in _GPU_PACKAGES)]
        for names in (first, *([peer] for peer in peers if peer in _GPU_PACKAGES)):
            cases = [Case(*load, name) for load in loads for name in names]
            if cause := _absence(names[0], gpu):
                outcomes |= {case: {"missing": cause} for case in cases}
            else:
                batches.append((Team.of(1), cases))

    timeout, interrupted = arguments.timeout or (1800 if arguments.full_tuning else 300), False
    try:
        for team, cases in batches:
            with Workers(_MEASURE, team, timeout) as workers:
                _measure(workers, cases, settings, outcomes, leads)
    except KeyboardInterrupt:
        interrupted = True  # What has been measured is still worth printing.
    if leads:
        rows = report.rows(outcomes, settings)
        print(json.dumps(rows, indent=2) if arguments.json else report.tables(rows))
        for line in report.absences(outcomes):
            print(line, file=sys.stderr if arguments.json else sys.stdout)
    ours_failed = any(case.contender == OURS and "ms" not in outcome for case, outcome in outcomes.items())
    # torchrun would stop the leading rank, and so the report, if another exited with an error.
    return 130 if interrupted else int(leads and ours_failed)


def _workloads(
    arguments: argparse.Namespace, names: list[str], tokens: int, ranks: int
) -> list[tuple[Shape, int, str]]:
    shapes = arguments.shape or [SHAPES[name] for name in names]
    check_shapes(shapes, arguments.routing or (), ranks)
    loads = (
        (shape, count, routing)
        for shape in shapes
        for count in arguments.tokens or [tokens]
        for routing in arguments.routing or (["router", "skewed"] if shape.can_skew else ["router"])
    )
    return list(dict.fromkeys(loads))


def _absence(contender: str, gpu: bool) -> str | None:
    if (package := _GPU_PACKAGES.get(contender)) is None:
        return None
    if importlib.util.find_spec(package) is None:
        return f"{package} is not installed"
    return None if gpu else "it needs a GPU"


def _measure(
    workers: Workers, cases: list[Case], settings: Settings, outcomes: dict[Case, Outcome], loud: bool
) -> None:
    hung: set[str] = set()
    for case in cases:
        if case.contender in hung:
            outcomes[case] = {"failed": "not tried, since an earlier case ran out of time; raise --timeout"}
            continue
        outcomes[case] = workers.run(Job(case, settings))
        if "hung" in outcomes[case] and not case.dispatcher:  # Under torchrun, ranks might not agree on what to skip.
            hung.add(case.contender)
        if loud:
            print(report.progress(case, outcomes[case]), file=sys.stderr, flush=True)
    for case in cases:
        if "ms" in outcomes[case] and case.contender != FLOOR:
            counts = workers.run(Job(case, settings, counting=True))
            outcomes[case] |= {"uncounted": counts["failed"]} if "failed" in counts else counts
