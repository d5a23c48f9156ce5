"""The command line of `moe-plugin convert`. PyTorch loads only when a conversion starts."""

import argparse
from pathlib import Path
from typing import Any

_MODEL = "a folder with config.json and safetensors"


def add_convert(commands: Any) -> Any:
    """Returns the parser's subcommands, for `add_export`."""
    convert = commands.add_parser("convert", help="import, upcycle or export a Hugging Face model")
    directions = convert.add_subparsers(required=True, metavar="DIRECTION")
    summary = "a Hugging Face model → weights and a recipe to train from"
    add_direction(directions, "import", summary, ("MODEL", _MODEL)).set_defaults(run=_import)
    summary = "a dense Hugging Face model → an import with experts"
    parser = add_direction(directions, "upcycle", summary, ("DENSE", _MODEL))
    parser.add_argument("--experts", metavar="N", type=int, required=True, help="in each layer; a multiple of K")
    parser.add_argument("--top-k", metavar="K", type=int, required=True, help="each MLP is cut into K experts")
    parser.add_argument(
        "--shared-width", metavar="W", type=int, default=0, help="this much of each MLP becomes a shared expert"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the routers' initial weights")
    parser.set_defaults(run=_upcycle)
    return directions


def add_direction(directions: Any, name: str, summary: str, source: tuple[str, str]) -> argparse.ArgumentParser:
    """With the arguments that every conversion takes. `source` is the first one's name and help."""
    parser = directions.add_parser(name, help=summary)
    parser.add_argument("source", metavar=source[0], type=_folder, help=source[1])
    parser.add_argument("target", metavar="OUT", type=_folder, help="a new or empty folder")
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="a Hugging Face name or folder, or bytes; by default the model's own"
    )
    return parser


def _folder(name: str) -> Path:
    return Path(name).expanduser().absolute()


def _import(arguments: argparse.Namespace) -> None:
    from moe_plugin_recipes.convert.importing import import_model

    import_model(arguments.source, arguments.target, arguments.tokenizer)


def _upcycle(arguments: argparse.Namespace) -> None:
    from moe_plugin_recipes.convert.upcycling import upcycle_model

    options = {name: getattr(arguments, name) for name in ("experts", "top_k", "shared_width", "seed", "tokenizer")}
    upcycle_model(arguments.source, arguments.target, **options)
