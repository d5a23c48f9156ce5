"""Options → the cases to run, most telling first, and the process that each runs in."""

import argparse
import importlib.util
import itertools
from dataclasses import dataclass

import torch

from moe_plugin_recipes.bench.options import check_shapes, launched_ranks
from moe_plugin_recipes.bench.plan import (
    DISPATCHERS,
    FLOOR,
    LAYER_WORKER,
    OURS,
    PEERS,
    SHAPES,
    STOCK,
    TARGET_TOKENS,
    Case,
    StepCase,
    Workload,
)
from moe_plugin_recipes.bench.workers import Team

_STEPS = "moe_plugin_recipes.bench.step"
# Peers that may tune for minutes, or crash, get a process each. The numbers are their shares of a time limit.
_APART = {"sonicmoe": ("sonicmoe", 4), "liger": ("liger_kernel", 3)}
_APART |= dict.fromkeys(("megatron-grouped-tensor", "megatron-op-fuser"), ("transformer_engine", 1))
_MAIN_SHARE, _STEP_SHARE = 11, 4


@dataclass(frozen=True)
class Batch:
    entry: str  # the workers' module
    team: Team
    cases: list[Case] | list[StepCase]
    share: int
    missing: str | None = None  # why it cannot run here


def batches(arguments: argparse.Namespace, steps: list[StepCase], gpu: bool, leads: bool) -> list[Batch]:
    found, launched = [], launched_ranks()
    if arguments.dispatchers or launched > 1:
        team = Team.launched() if launched > 1 else Team.of(arguments.ranks or max(2, torch.cuda.device_count()))
        loads = _workloads(arguments, ["fine" if gpu else "olmo-mini"], 4096 if gpu else 256, team.size)
        found.append(
            Batch(LAYER_WORKER, team, [Case(load, *entry) for load in loads for entry in DISPATCHERS], _MAIN_SHARE)
        )
    if not leads or arguments.dispatchers:
        return found
    training = [Batch(_STEPS, Team.of(1), steps, _STEP_SHARE)] if steps else []
    if steps and not arguments.suite:
        return training
    names = [FLOOR, OURS, STOCK, *(peer for peer in PEERS if arguments.peers is None or peer in arguments.peers)]
    shapes, tokens = (["olmo", "fine", "finest"], TARGET_TOKENS) if gpu else (["olmo-mini", "fine-mini"], 512)
    if arguments.suite:
        cases = _suite(shapes, tokens, names, recorded=arguments.run_folder is not None)
    else:
        cases = [Case(load, name) for load in _workloads(arguments, shapes, tokens, 1) for name in names]
    found += [Batch(LAYER_WORKER, Team.of(1), [case for case in cases if case.contender not in _APART], _MAIN_SHARE)]
    apart = [
        Batch(
            LAYER_WORKER, Team.of(1), [case for case in cases if case.contender == name], share, _absence(package, gpu)
        )
        for name, (package, share) in _APART.items()
        if name in names
    ]
    return found + training + apart


def _suite(shapes: list[str], tokens: int, names: list[str], recorded: bool) -> list[Case]:
    """A size's workloads are neighbours, since each change of size compiles anew."""
    balanced, uneven = [("uniform", False), ("uniform", True)], [("skewed", False)] + [("recorded", False)] * recorded
    # Megatron's further forms run only where a target takes its fastest.
    fewer, quarter = [name for name in names if not name.startswith(f"{STOCK}-")], tokens // 4
    sizes = {
        tokens: [*((kind, names) for kind in balanced), *((kind, fewer) for kind in uneven)],
        quarter: [(kind, fewer) for kind in balanced],
        10 * quarter: [(balanced[0], [OURS])],
    }
    return [
        Case(Workload(SHAPES[shape], count, *kind), name)
        for (count, kinds), shape in itertools.product(sizes.items(), shapes)
        for kind, contenders in kinds
        for name in contenders
    ]


def _workloads(arguments: argparse.Namespace, names: list[str], tokens: int, ranks: int) -> list[Workload]:
    shapes = arguments.shape or [SHAPES[name] for name in names]
    check_shapes(shapes, arguments.routing or (), ranks)
    recorded = ["recorded"] * (arguments.run_folder is not None)
    loads = (
        Workload(shape, count, routing, main_grad)
        for shape in shapes
        for count in arguments.tokens or [tokens]
        for routing in arguments.routing or ["router", *["skewed"] * shape.can_skew, *recorded]
        for main_grad in {None: [False], "on": [True], "both": [False, True]}[arguments.main_grad]
    )
    return list(dict.fromkeys(loads))


def _absence(package: str, gpu: bool) -> str | None:
    if importlib.util.find_spec(package) is None:
        return f"{package} is not installed"
    return None if gpu else "it needs a GPU"
