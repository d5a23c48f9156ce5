"""The command's options. PyTorch loads once they have been checked."""

import argparse
import os
from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.arguments import add_import, import_modules
from moe_plugin_recipes.bench.arguments import at_least, parse_shape
from moe_plugin_recipes.bench.options import launched_ranks
from moe_plugin_recipes.bench.plan import SHAPES
from moe_plugin_recipes.plan.job import load_job

SAMPLES, TIMEOUT = 5, 90
_FOR_SHAPES = ("tokens", "dtype", "activation", "layout", "main_grad", "transposed")


def add_tune(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="find and store the fastest kernels for this GPU",
        description="Check and time the candidates for each product of the routed experts, confirm the winners on a "
        "whole layer beside Megatron's, and store them for experts=auto. Exits with 1 if nothing could be stored.",
    )
    option = parser.add_argument
    option("recipe", metavar="RECIPE", nargs="?", help="a YAML file or a shipped name; its data is not read")
    option("overrides", metavar="key=value", nargs="*", default=[], help="such as parallel.expert=16")
    option(
        "--shape",
        nargs="+",
        type=parse_shape,
        help=f"instead, what one rank holds: {', '.join(SHAPES)}, or hidden,expert_width,shared_width,experts,top_k",
    )
    option("--job", nargs=argparse.REMAINDER, help="instead, the flags of a launcher job; this option comes last")
    option("--samples", type=at_least(1), default=SAMPLES, help=f"timings of each candidate (default: {SAMPLES})")
    option("--timeout", type=at_least(1), default=TIMEOUT, help=f"seconds for one candidate (default: {TIMEOUT})")
    option("--json", action="store_true", help="print a list of objects, and nothing else, to stdout")
    add_import(parser)
    option = parser.add_argument_group("with --shape").add_argument
    option("--tokens", type=at_least(1), help="(default: 16384 on a GPU, 512 on a CPU)")
    option("--dtype", choices=("bf16", "fp16", "fp32"), help="(default: bf16 on a GPU, fp32 on a CPU)")
    option(
        "--activation", help="a name, and any settings: 'quick_geglu clamp=7 offset=1 interleaved' (default: swiglu)"
    )
    option("--transposed", action="store_true", default=None, help="weights lie as gpt-oss's do in transformers")
    option("--layout", choices=("stack", "separate"), help="one tensor, or one an expert as in Megatron (the default)")
    option("--main-grad", choices=("on", "off", "both"), help="fp32 accumulation, as in Megatron (default: on)")
    parser.set_defaults(run=_tune)


def _tune(arguments: argparse.Namespace) -> int:
    if sum(source is not None for source in (arguments.recipe, arguments.shape, arguments.job)) != 1:
        raise ConfigError("Name one thing to tune: a recipe, --shape or --job; see moe-plugin tune --help.")
    for name in _FOR_SHAPES:
        if getattr(arguments, name) is not None and not arguments.shape:
            raise ConfigError(f"--{name.replace('_', '-')} is for --shape; a recipe or a job has its own.")
    if launched_ranks() > 1:
        raise ConfigError("The tuner needs one GPU to itself; run it without torchrun.")
    import_modules(arguments)
    # The vocabulary has no bearing on the experts, so no tokenizer is loaded to find it.
    recipe = (
        None
        if arguments.recipe is None
        else load_job(arguments.recipe, [*arguments.overrides, "data.vocab_size=2"]).recipe
    )
    if recipe and recipe.parallel.accelerator == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # For the workers too.
    from moe_plugin_recipes.tune.command import run

    return run(arguments, recipe)
