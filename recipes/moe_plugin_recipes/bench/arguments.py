"""The command's options. Nothing here imports PyTorch."""

import argparse
from collections.abc import Callable
from typing import Any

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.errors import nearest
from moe_plugin_recipes.arguments import FigureFile
from moe_plugin_recipes.bench.options import check_shapes, launched_ranks, step_cases
from moe_plugin_recipes.bench.plan import PEERS, ROUTINGS, SHAPES, Shape
from moe_plugin_recipes.bench.recorded import read_recorded

# Each kind of run, and the options that would have no effect on it.
_NOT_WITH = {
    "suite": ("shape", "tokens", "routing", "main_grad", "dispatchers", "dispatch_targets"),
    "dispatch_targets": (
        *("dispatchers", "step", "routing", "run_folder", "main_grad", "peers", "no_transformer_engine"),
        *("full_tuning", "time_limit", "chart"),
    ),
    "dispatchers": ("peers", "full_tuning", "step", "chart"),
    "step": ("shape", "tokens", "routing", "run_folder", "dtype", "main_grad", "peers", "full_tuning", "chart"),
}


def add_bench(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="check and time the layer beside its peers",
        description="Check, then time, one whole MoE layer, forward plus backward, beside its peers.",
    )
    option = parser.add_argument
    option("--suite", action="store_true", help="all that the targets need; on a GPU it ends within ten minutes")
    option(
        "--step",
        nargs="*",
        metavar=("RECIPE", "key=value"),
        help="time whole training steps, and the monitor, instead (default: olmo-small on a GPU, olmo-tiny on a CPU)",
    )
    option(
        "--shape",
        nargs="+",
        type=parse_shape,
        help=f"{', '.join(SHAPES)}, or hidden,expert_width,shared_width,experts,top_k (default: the first three on a "
        "GPU, the last two on a CPU)",
    )
    option("--tokens", nargs="+", type=at_least(1), help="on each rank (default: 16384 on a GPU, 512 on a CPU)")
    option("--routing", nargs="+", choices=ROUTINGS, help="(default: router, skewed and, with --run, recorded)")
    option("--run", dest="run_folder", metavar="RUN", help="a monitored run, whose counts recorded routing replays")
    option("--dtype", choices=("bf16", "fp32"), help="(default: bf16 on a GPU, fp32 on a CPU)")
    option("--main-grad", nargs="?", const="on", choices=("on", "both"), help="accumulate weight gradients in fp32")
    option("--peers", nargs="*", choices=PEERS, help="those to run beside megatron and the floor (default: all)")
    option("--no-transformer-engine", action="store_true", help="use Megatron's local modules even if it is installed")
    option("--full-tuning", action="store_true", help="let Liger and SonicMoE try all their configurations (slow)")
    option("--dispatchers", action="store_true", help="compare dispatchers instead (default: one shape, fewer tokens)")
    option(
        "--dispatch-targets",
        nargs="*",
        choices=("lending", "bytes", "hosts"),
        help="measure lending and the bytes sent instead (default: the first two; hosts under torchrun)",
    )
    option("--ranks", type=at_least(2), help="ranks to start for --dispatchers (default: one a GPU, at least 2)")
    option("--samples", type=at_least(1), help="timings of a case (default: 10; 5 in the suite; 3 of steps)")
    option("--timeout", type=at_least(1), help="seconds for one case (default: 300; 1800 with steps or full tuning)")
    option("--time-limit", type=at_least(1), help="seconds for all cases; those that do not fit are listed as skipped")
    option("--chart", metavar="FILE", help="draw the layers' throughput into a .png, .svg or .pdf")
    option("--json", action="store_true", help="print a list of objects, and nothing else, to stdout")
    parser.set_defaults(run=_bench)


def _bench(arguments: argparse.Namespace) -> int:
    _check_options(arguments)
    if arguments.dispatch_targets is not None:
        from moe_plugin_recipes.bench.dispatch_targets import bench_dispatch_targets

        return bench_dispatch_targets(arguments, launched_ranks())
    check_shapes(arguments.shape or (), arguments.routing or (), arguments.ranks or launched_ranks())
    step_cases(arguments, "olmo-tiny")  # Its faults need not wait for PyTorch.
    recorded = None if arguments.run_folder is None else read_recorded(arguments.run_folder)
    chart_file = None if arguments.chart is None else FigureFile("--chart", arguments.chart)
    from moe_plugin_recipes.bench.command import bench

    return bench(arguments, recorded, chart_file)


def _check_options(arguments: argparse.Namespace) -> None:
    given = [name for name, value in vars(arguments).items() if value is not None and value is not False]
    kind = next((kind for kind in _NOT_WITH if kind in given), "")
    if idle := [_flag(name) for name in _NOT_WITH.get(kind, ()) if name in given]:
        raise ConfigError(f"{' and '.join(idle)} would have no effect with {_flag(kind)}; drop one or the other.")
    if arguments.ranks and not arguments.dispatchers:
        raise ConfigError("--ranks is for comparing dispatchers; add --dispatchers.")
    for name in ("ranks", "suite", "step", "time_limit"):
        if name in given and launched_ranks() > 1:
            raise ConfigError(f"{_flag(name)} needs a command that starts its own ranks; run it without torchrun.")
    if arguments.routing and ("recorded" in arguments.routing) != ("run_folder" in given):
        raise ConfigError("--routing recorded replays the counts of --run RUN; give both, or neither.")


def _flag(name: str) -> str:
    return "--" + name.removesuffix("_folder").replace("_", "-")


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    try:
        hidden, width, shared, experts, top_k = map(int, text.split(","))
    except ValueError:
        hint = "" if "," in text else f" ({nearest(text, SHAPES)})"
        raise argparse.ArgumentTypeError(
            f"{text} is neither a known shape{hint} nor five integers: hidden,expert_width,shared_width,experts,top_k"
        ) from None
    if top_k < 2:
        raise argparse.ArgumentTypeError("top_k must be at least 2, or the router has no task gradient to check")
    if experts > hidden:
        raise argparse.ArgumentTypeError("the input steers the routes, so hidden must be at least the experts")
    try:
        MoEConfig(hidden, width, experts, top_k, shared)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
    return Shape(text, hidden, width, shared, experts, top_k)


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} must be an integer of at least {least}")
        return int(text)

    return parse
