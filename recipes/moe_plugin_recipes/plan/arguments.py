"""The command's options, and which of its two forms they ask for. PyTorch loads once they have been checked."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError, registry
from moe_plugin.diagnostics.files import read_routing
from moe_plugin.errors import nearest
from moe_plugin_recipes.arguments import add_import, import_modules
from moe_plugin_recipes.loading import shipped_recipes
from moe_plugin_recipes.plan.job import load_job
from moe_plugin_recipes.plan.tables import forecast_text, replay_text

_FOR_RUNS = ("factors", "policies", "target", "from_step", "samples", "link_speeds", "tflops", "ranks_per_node")


def add_plan(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="size a recipe, or choose a capacity from a run",
        description="From a recipe: parameters, FLOPs, memory and bytes. From a run: drops, and what lending saves.",
    )
    parser.add_argument("source", metavar="RECIPE|RUN", help="a YAML file, a shipped name, or a run's folder")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as parallel.expert=16")
    parser.add_argument("--json", action="store_true", help="print one object, and nothing else, to stdout")
    add_import(parser)
    option = parser.add_argument_group("for a recipe").add_argument
    option("--ranks", type=int, help="in the whole job, on nodes of parallel.devices or 8")
    option = parser.add_argument_group("for a run").add_argument
    option("--factors", nargs="+", type=float, metavar="C", help="(default: 1 1.1 1.25 1.5 2, and the run's own)")
    option("--policies", nargs="+", metavar="NAME", help="(default: rank expert, and the run's own)")
    option("--target", type=float, help="the share of routes that may be dropped (default: 0.001)")
    option("--from-step", type=int, metavar="STEP", help="leave out earlier steps, such as the first transient")
    option("--samples", type=int, help="replay at most this many dispatches (default: 4000)")
    option = parser.add_argument_group("for the cost of lending in a run").add_argument
    option("--link-speeds", nargs=2, type=float, metavar=("NODE", "NETWORK"), help="GB/s a rank (default: 300 50)")
    option("--tflops", type=float, help="the rate at which a rank computes its experts (default: 500)")
    option("--ranks-per-node", type=int, metavar="N", help="of one expert group (default: 8)")
    parser.set_defaults(run=_plan)


def _plan(arguments: argparse.Namespace) -> None:
    import_modules(arguments)
    for name in ("ranks", "samples", "ranks_per_node"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            raise ConfigError(f"{_flag(name)} {value} must be at least 1.")
    shipped, path = arguments.source.lower() in shipped_recipes(), Path(arguments.source).expanduser()
    if not (shipped or os.path.exists(path)):
        hint = nearest(arguments.source, shipped_recipes())
        raise ConfigError(f"{arguments.source!r} is no run's folder, no file and no shipped recipe. {hint}")
    is_run = not shipped and path.is_dir()
    figures = _from_run(arguments) if is_run else _from_recipe(arguments)
    text = replay_text if is_run else forecast_text
    print(json.dumps(figures, indent=1, allow_nan=False) if arguments.json else text(figures))


def _from_recipe(arguments: argparse.Namespace) -> dict[str, Any]:
    for name in _FOR_RUNS:
        if getattr(arguments, name) is not None:
            raise ConfigError(f"{_flag(name)} needs a run, and {arguments.source!r} is not a folder.")
    if arguments.ranks and any(override.startswith("parallel.nodes=") for override in arguments.overrides):
        raise ConfigError("--ranks decides the number of nodes; drop it, or parallel.nodes.")
    job = load_job(arguments.source, arguments.overrides, arguments.ranks)
    from moe_plugin_recipes.plan.forecast import forecast

    return forecast(job)


def _from_run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.overrides or arguments.ranks:
        raise ConfigError(
            f"{arguments.source!r} is a run, whose counts no setting can change; use --factors and --policies, or "
            "plan from its recipe.yaml."
        )
    options = {name: value for name in _FOR_RUNS if (value := getattr(arguments, name)) is not None}
    for name in {"factors", "link_speeds", "tflops"} & options.keys():
        values = options[name] if isinstance(options[name], list) else [options[name]]
        if not all(0 < value < math.inf for value in values):
            raise ConfigError(f"{_flag(name)} {' '.join(map(str, values))} must be finite and above 0.")
    if not 0 <= options.get("target", 0) < 1:
        raise ConfigError(f"--target {arguments.target} must be at least 0 and below 1; 0.01 means 1% of routes.")
    if "policies" in options:
        options["policies"] = [registry.capacity_policies.canonical("--policies", name) for name in arguments.policies]
    record = read_routing(arguments.source)
    from moe_plugin_recipes.plan.replay import replay

    return replay(record, **options)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
