"""A recipe's Lightning loggers."""

import inspect
from pathlib import Path

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from moe_plugin.errors import ConfigError, nearest
from moe_plugin_recipes.recipe import Log, LoggerChoice


def build_loggers(log: Log, folder: Path) -> list[Logger]:
    return [_logger(f"log.loggers[{index}]", choice, folder) for index, choice in enumerate(log.loggers)]


def tensorboard(folder: Path, step: int) -> Logger:
    """It hides what an earlier start logged after `step` finished steps. Lightning numbers its entries from 0."""
    return TensorBoardLogger(folder, name="tensorboard", version="", default_hp_metric=False, purge_step=step)


def _logger(key: str, choice: LoggerChoice, folder: Path) -> Logger:
    # Only classes that are already imported, so that a recipe from elsewhere cannot make a module run.
    known = {cls.__name__: cls for cls in _descendants(Logger)}
    name = choice.name.rpartition(".")[2]
    if name not in known:
        raise ConfigError(
            f"{key}.name={choice.name!r} is not a loaded Lightning logger. {nearest(name, known)} "
            "Load another package's with --import MODULE."
        )
    where = {"save_dir": str(folder)} if "save_dir" in inspect.signature(known[name]).parameters else {}
    try:
        return known[name](**where | choice.args)
    except (ImportError, TypeError, ValueError) as error:
        raise ConfigError(f"{key} cannot start {name}: {error}") from None


def _descendants(cls: type[object]) -> list[type]:
    return [descendant for child in cls.__subclasses__() for descendant in (child, *_descendants(child))]
