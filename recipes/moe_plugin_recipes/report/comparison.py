"""What sets runs apart, and their losses. A run needs no routing files for this, so a dense baseline can join."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from moe_plugin import ConfigError
from moe_plugin_recipes.evaluation.results import Evaluation, read_evaluation
from moe_plugin_recipes.loading import parse_recipe
from moe_plugin_recipes.report.run import Run, read_step_log

_NAMED_SETTINGS = 3  # in a label; the page has a table of all
_NO_EFFECT = ("run_dir", "version", "log", "data.cache_dir")  # on what a run learns
# Under other values of these, a held-out loss is that of other tokens.
_HELD_OUT_KEYS = ("data.", "model.sequence_length", "train.global_batch", "train.validation_batches")


@dataclass(frozen=True)
class Entry:
    """One folder of the command line."""

    name: str
    folder: Path
    routing: Run | None
    settings: dict[str, Any]  # those in which the runs differ; empty without a recipe
    logged: dict[str, tuple[np.ndarray, np.ndarray]]  # steps and values, from `metrics.jsonl`
    evaluation: Evaluation | None

    @property
    def label(self) -> str:
        words = [f"{key}={written(value)}" for key, value in self.settings.items()]
        if len(words) > _NAMED_SETTINGS:
            words[_NAMED_SETTINGS:] = [f"{len(words) - _NAMED_SETTINGS} more"]
        return f"{', '.join(words)} ({self.name})" if words else self.name

    @property
    def held_out(self) -> tuple[int, float] | None:
        """The last validation's step and loss."""
        if "val_loss" not in self.logged:
            return None
        steps, losses = self.logged["val_loss"]
        return int(steps[-1]), float(losses[-1])


def read_entries(arguments: Sequence[str]) -> list[Entry]:
    """Each is called by its folder's name, or by its whole path if names repeat."""
    folders = [Path(argument).expanduser() for argument in arguments]
    for argument, folder in zip(arguments, folders, strict=True):
        if not folder.is_dir():
            raise ConfigError(f"{argument!r} is not a folder; give a run's run_dir, or the folder of its monitor.")
    homes = [folder.parent if folder.name == "routing" else folder for folder in map(Path.resolve, folders)]
    names = [home.name for home in homes]
    if len(set(names)) < len(names):
        names = list(arguments)
    recipes = {index: _recipe(home) for index, home in enumerate(homes) if (home / "recipe.yaml").is_file()}
    differences = dict(_differences(list(recipes.values())))
    entries = []
    for index, (name, folder, home) in enumerate(zip(names, folders, homes, strict=True)):
        logged, evaluation = read_step_log(home / "metrics.jsonl"), read_evaluation(home)
        monitored = any((path / "header.json").exists() for path in (folder, folder / "routing"))
        routing = Run(name, folder) if monitored or not (logged or evaluation) else None
        place = list(recipes).index(index) if index in recipes else None
        settings = {} if place is None else {key: values[place] for key, values in differences.items()}
        entries.append(Entry(name, folder, routing, settings, logged, evaluation))
    return entries


def incomparable(entries: Sequence[Entry]) -> list[str]:
    """The differing settings that make the runs validate on other tokens."""
    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    return [key for key in keys if key.startswith(_HELD_OUT_KEYS)]


def written(value: Any) -> str:
    """As in an override."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _recipe(folder: Path) -> Any:
    return OmegaConf.to_container(parse_recipe(str(folder / "recipe.yaml")))


def _differences(values: list[Any], key: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each key whose values differ. One that only a later release writes is passed over."""
    if not values or key in _NO_EFFECT:
        return
    if all(isinstance(value, dict) for value in values):
        for name in values[0]:
            if all(name in value for value in values):
                yield from _differences([value[name] for value in values], f"{key}.{name}" if key else str(name))
    elif any(value != values[0] for value in values):
        yield key, values
