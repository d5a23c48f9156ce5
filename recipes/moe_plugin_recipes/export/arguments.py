"""The command line of `moe-plugin convert export`. PyTorch loads only when it starts."""

import argparse
from typing import Any

from moe_plugin_recipes.arguments import add_import, import_modules
from moe_plugin_recipes.convert.architectures import ARCHITECTURES
from moe_plugin_recipes.convert.arguments import add_direction


def add_export(directions: Any) -> None:
    source = ("RUN", "a run or --save folder, a checkpoint, or an import")
    parser = add_direction(directions, "export", "a run's weights → a Hugging Face model", source)
    parser.add_argument(
        "--architecture",
        type=lambda name: name.lower().replace("-", "_"),
        choices=ARCHITECTURES,
        help="by default the first that can represent the model",
    )
    parser.add_argument(
        "--dtype", type=str.lower, choices=("fp32", "bf16", "fp16"), help="by default each weight's own"
    )
    parser.add_argument("--recipe", metavar="FILE", help="the run's recipe.yaml, for a checkpoint that was moved")
    add_import(parser)
    parser.set_defaults(run=_export)


def _export(arguments: argparse.Namespace) -> None:
    from moe_plugin_recipes.export.model import export_model

    import_modules(arguments)
    options = {name: getattr(arguments, name) for name in ("architecture", "dtype", "recipe", "tokenizer")}
    export_model(arguments.source, arguments.target, **options)
