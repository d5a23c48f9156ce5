"""The command's options. Nothing here imports PyTorch."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.errors import nearest
from moe_plugin_recipes.bench.plan import PEERS, ROUTINGS, SHAPES, SKEW, Shape


def add_bench(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="check and time the layer beside its peers",
        description="Check, then time, one whole MoE layer, forward plus backward, beside its peers.",
    )
    option = parser.add_argument
    option(
        "--shape",
        nargs="+",
        type=_shape,
        help=f"{', '.join(SHAPES)}, or hidden,expert_width,shared_width,experts,top_k (default: the first three on a "
        "GPU, the last two on a CPU)",
    )
    option("--tokens", nargs="+", type=_at_least(1), help="on each rank (default: 16384 on a GPU, 512 on a CPU)")
    option("--routing", nargs="+", choices=ROUTINGS, help="(default: router and skewed)")
    option("--dtype", choices=("bf16", "fp32"), help="(default: bf16 on a GPU, fp32 on a CPU)")
    option("--main-grad", action="store_true", help="accumulate every weight gradient into an fp32 main_grad")
    option("--peers", nargs="*", choices=PEERS, help="those to run beside megatron and the floor (default: all)")
    option("--no-transformer-engine", action="store_true", help="use Megatron's local modules even if it is installed")
    option("--full-tuning", action="store_true", help="let Liger and SonicMoE try all their configurations (slow)")
    option("--dispatchers", action="store_true", help="compare dispatchers instead (default: one shape, fewer tokens)")
    option("--ranks", type=_at_least(2), help="ranks to start for --dispatchers (default: one a GPU, at least 2)")
    option("--samples", type=_at_least(1), default=10, help="timings of each contender (default: 10)")
    option("--timeout", type=_at_least(1), help="seconds for one case (default: 300, or 1800 with --full-tuning)")
    option("--json", action="store_true", help="print a list of objects, and nothing else, to stdout")
    parser.set_defaults(run=_bench)


def launched_ranks() -> int:
    """How many ranks torchrun has started, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def check_shapes(shapes: Sequence[Shape], routings: Sequence[str], ranks: int) -> None:
    for shape in shapes:
        if shape.num_experts % ranks:
            raise ConfigError(
                f"--shape {shape.name} has {shape.num_experts} experts, which {ranks} ranks cannot share; change "
                "--shape or the number of ranks."
            )
        if "skewed" in routings and not shape.can_skew:
            raise ConfigError(
                f"--routing skewed needs at least {SKEW} times top_k experts, and --shape {shape.name} has fewer; "
                "choose router or uniform."
            )


def _bench(arguments: argparse.Namespace) -> int:
    if arguments.ranks and not arguments.dispatchers:
        raise ConfigError("--ranks is for comparing dispatchers; add --dispatchers.")
    if arguments.ranks and launched_ranks() > 1:
        raise ConfigError("--ranks starts ranks, and torchrun already has; drop one of the two.")
    if arguments.dispatchers and (arguments.peers is not None or arguments.full_tuning):
        raise ConfigError("--peers and --full-tuning have no effect on --dispatchers; drop them.")
    check_shapes(arguments.shape or (), arguments.routing or (), arguments.ranks or launched_ranks())
    from moe_plugin_recipes.bench.command import bench

    return bench(arguments)


def _shape(text: str) -> Shape:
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


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} must be an integer of at least {least}")
        return int(text)

    return parse
