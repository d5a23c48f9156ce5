"""The `moe-plugin` command. PyTorch and Megatron load only once a command's input has been checked."""

import argparse
import dataclasses
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from tqdm import tqdm

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.errors import RankError, StorageError
from moe_plugin_recipes.arguments import add_import, import_modules
from moe_plugin_recipes.bench import add_bench
from moe_plugin_recipes.convert import add_convert
from moe_plugin_recipes.data import open_corpus
from moe_plugin_recipes.doctor import add_doctor
from moe_plugin_recipes.evaluation import add_eval
from moe_plugin_recipes.export import add_export
from moe_plugin_recipes.launch import add_launch
from moe_plugin_recipes.loading import load_recipe, shipped_recipes
from moe_plugin_recipes.plan import add_plan
from moe_plugin_recipes.report import add_report
from moe_plugin_recipes.streams import outliving_readers
from moe_plugin_recipes.study import command as study
from moe_plugin_recipes.tune import add_tune


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see {self.prog} --help.")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr if record.levelno >= logging.WARNING else sys.stdout)


@outliving_readers()
def main(argv: Sequence[str] | None = None) -> int:
    _configure_output()
    # OpenMP's threads otherwise spin for so long that one other busy process slows a CPU run fortyfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    try:
        parser = _parser()
        arguments, rest = parser.parse_known_args(argv)
        if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        if rest:  # argparse does not take up positional arguments again after an option.
            arguments.overrides = [*arguments.overrides, *rest]
        return arguments.run(arguments) or 0
    except ConfigError as error:
        print(f"moe-plugin: error: {_line(error)}", file=sys.stderr)
        return 2
    except (FloatingPointError, RankError, StorageError) as error:
        print(f"moe-plugin: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="moe-plugin", description="Mixture-of-Experts pretraining on Megatron-Core and Lightning.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train = commands.add_parser("train", help="train a model from a recipe", description="Train, or resume, a run.")
    train.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of {', '.join(shipped_recipes())}")
    train.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")
    add_import(train)
    train.set_defaults(run=_train)
    add_eval(commands)
    add_launch(commands)
    add_doctor(commands)
    add_export(add_convert(commands))
    add_bench(commands)
    add_tune(commands)
    add_report(commands)
    add_plan(commands)
    study.add_arguments(commands.add_parser("study", help="run a small experiment on the layer"))
    return parser


def _train(arguments: argparse.Namespace) -> None:
    import_modules(arguments)
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    corpus = open_corpus(recipe.data, recipe.model.sequence_length)
    from moe_plugin_recipes.training.run import train
    from moe_plugin_recipes.tune.training import with_fixed_kernels

    train(recipe, corpus, with_fixed_kernels)


def _line(error: ConfigError) -> str:
    # Megatron raises an error anew at each level of the model, with that level's name appended.
    while isinstance(error.__context__, ConfigError) and not error.__suppress_context__:
        error = error.__context__
    # The layer names its options as `MoEConfig` does, and a recipe has them under `moe`.
    options = {field.name for field in dataclasses.fields(MoEConfig)}
    of_layer = error.key.partition(".")[0] in options if error.key else error.names_sibling
    return " ".join(str(error.within("moe.") if of_layer else error).splitlines())


def _configure_output() -> None:
    """Show our own notices, and hide our hosts' remarks on optional packages and on their own future."""
    for name in ("moe_plugin", "moe_plugin_recipes"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_AboveProgressBar()], False
        logger.setLevel(logging.INFO)
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"megatron\.")
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category)
