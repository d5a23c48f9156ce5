"""The command's options, and what it prints."""

import argparse
import contextlib
import json
import sys
from typing import Any

from moe_plugin_recipes.arguments import add_import, import_modules
from moe_plugin_recipes.evaluation.results import Evaluation, Measurement, layer_metrics


def add_eval(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="measure the loss and the routing of trained weights",
        description="Give the held-out loss and the routing of a run, a checkpoint or an import. Nothing is trained.",
    )
    parser.add_argument("source", metavar="RUN", help="a run or --save folder, a checkpoint, or an import")
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="such as data.validation_path=[web,code]"
    )
    parser.add_argument("--recipe", metavar="FILE", help="for a checkpoint that is not in its run's folder")
    parser.add_argument("--json", action="store_true", help="print the results as one object, and nothing else")
    add_import(parser)
    parser.set_defaults(run=_eval)


def _eval(arguments: argparse.Namespace) -> None:
    import_modules(arguments)
    from moe_plugin_recipes.evaluation.run import evaluate

    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        evaluation = evaluate(arguments.source, arguments.recipe, arguments.overrides)
    if evaluation is not None:  # Only rank 0 prints.
        print(json.dumps(evaluation.as_json(), indent=1) if arguments.json else _table(evaluation))


def _table(evaluation: Evaluation) -> str:
    rows = [*evaluation.paths, evaluation.overall] if evaluation.paths else [evaluation.overall]
    width = max(len(row.name) for row in rows) + 2
    heading = f"{'Data':<{width}}{'Tokens':>12}{'Loss':>10}{'Perplexity':>12}"
    if evaluation.overall.requested:
        heading += f"{'Max/mean':>10}{'Starved':>9}{'Unused':>8}   (experts, in the worst layer)"
    return "\n".join([heading, *(f"{row.name:<{width}}{_figures(row)}" for row in rows)])


def _figures(row: Measurement) -> str:
    text = f"{row.tokens:>12,}{row.loss:>10.4f}{row.perplexity:>12.5g}"
    if layers := [layer_metrics(counts) for counts in row.requested.values()]:
        worst = {name: max(layer[name] for layer in layers) for name in layers[0]}
        text += f"{worst['imbalance']:>10.2f}{worst['starved_experts']:>9}{worst['dead_experts']:>8}"
    return text
