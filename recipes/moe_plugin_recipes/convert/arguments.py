"""The command line of `moe-plugin convert`. PyTorch loads only when a conversion starts."""

import argparse
from pathlib import Path
from typing import Any

from moe_plugin_recipes.arguments import add_import, import_modules
from moe_plugin_recipes.convert.architectures import ARCHITECTURES


def add_convert(commands: Any) -> None:
    convert = commands.add_parser("convert", help="import, upcycle or export a Hugging Face model")
    directions = convert.add_subparsers(required=True, metavar="DIRECTION")
    inward = directions.add_parser("import", help="a Hugging Face model → weights and a recipe to train from")
    inward.add_argument("source", metavar="MODEL", type=_folder, help="a folder with config.json and safetensors")
    inward.set_defaults(run=_import)
    upward = directions.add_parser("upcycle", help="a dense Hugging Face model → an import with experts")
    upward.add_argument("source", metavar="DENSE", type=_folder, help="a folder with config.json and safetensors")
    upward.add_argument("--experts", metavar="N", type=int, required=True, help="in each layer; a multiple of K")
    upward.add_argument("--top-k", metavar="K", type=int, required=True, help="each MLP is cut into K experts")
    upward.add_argument(
        "--shared-width", metavar="W", type=int, default=0, help="this much of each MLP becomes a shared expert"
    )
    upward.add_argument("--seed", type=int, default=0, help="of the routers' initial weights")
    upward.set_defaults(run=_upcycle)
    outward = directions.add_parser("export", help="a run's weights → a Hugging Face model")
    outward.add_argument(
        "source", metavar="RUN", type=_folder, help="a run or --save folder, a checkpoint, or an import"
    )
    outward.add_argument(
        "--architecture",
        type=lambda name: name.lower().replace("-", "_"),
        choices=ARCHITECTURES,
        help="by default the first that can represent the model",
    )
    outward.add_argument(
        "--dtype", type=str.lower, choices=("fp32", "bf16", "fp16"), help="by default the weights' own"
    )
    outward.add_argument("--recipe", metavar="FILE", help="the run's recipe.yaml, for a checkpoint that was moved")
    add_import(outward)
    outward.set_defaults(run=_export)
    for parser in (inward, upward, outward):
        parser.add_argument("target", metavar="OUT", type=_folder, help="a new or empty folder")
        parser.add_argument(
            "--tokenizer", metavar="NAME", help="a Hugging Face name or folder, or bytes; by default the model's own"
        )


def _folder(name: str) -> Path:
    return Path(name).expanduser().absolute()


def _import(arguments: argparse.Namespace) -> None:
    from moe_plugin_recipes.convert.importing import import_model

    import_model(arguments.source, arguments.target, arguments.tokenizer)


def _upcycle(arguments: argparse.Namespace) -> None:
    from moe_plugin_recipes.convert.upcycling import upcycle_model

    options = {name: getattr(arguments, name) for name in ("experts", "top_k", "shared_width", "seed", "tokenizer")}
    upcycle_model(arguments.source, arguments.target, **options)


def _export(arguments: argparse.Namespace) -> None:
    from moe_plugin_recipes.convert.exporting import export_model

    import_modules(arguments)
    options = {name: getattr(arguments, name) for name in ("architecture", "dtype", "recipe", "tokenizer")}
    export_model(arguments.source, arguments.target, **options)
