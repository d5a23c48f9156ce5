"""An import's folder: `import.json`, `weights/` under our names, `tokenizer/` and `recipe.yaml`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.files import read_json
from moe_plugin_recipes.convert.shards import Shards
from moe_plugin_recipes.convert.weights import SELECTION_BIAS, blocks, require_shapes
from moe_plugin_recipes.data import DataConfig
from moe_plugin_recipes.data.tokenizer import load_tokenizer
from moe_plugin_recipes.recipe import UNRECORDED, Recipe

_log = logging.getLogger(__name__)

IMPORT_VERSION = 1
MANIFEST, WEIGHTS, TOKENIZER = "import.json", "weights", "tokenizer"


def is_import(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def imported_settings(folder: Path) -> dict[str, Any]:
    """The model's `weight_settings` and `position_settings`."""
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("version")) != IMPORT_VERSION or not isinstance(manifest.get("settings"), dict):
        raise ConfigError(f"{str(folder)!r} has import format {version}; upgrade moe-plugin, or import it again.")
    return UNRECORDED | manifest["settings"]


def open_import(folder: Path, recipe: Recipe) -> Shards:
    """The weights, once it is sure that they are whole and that `recipe` gives them their original meaning."""
    require_settings(recipe.weight_settings, imported_settings(folder), folder)
    weights = Shards(folder / WEIGHTS)
    expected = ((w.name, w.shape) for block in blocks(recipe, recipe.model.vocab_size or 0) for w in block)
    require_shapes(weights, expected, "the recipe", SELECTION_BIAS)
    return weights


def with_moved_tokenizer(recipe: Recipe, run: Path) -> Recipe:
    """A run's recipe has absolute paths. If the run lies in its import and both were moved, so was the tokenizer."""
    former, present = Path(recipe.run_dir).parent / TOKENIZER, run.resolve().parent / TOKENIZER
    if Path(recipe.data.tokenizer) != former or former.exists() or not is_import(present.parent):
        return recipe
    return replace(recipe, data=replace(recipe.data, tokenizer=str(present)))


def require_settings(settings: Mapping[str, Any], saved: Mapping[str, Any], folder: Path) -> None:
    for key, value in settings.items():
        if saved.get(key, value) != value:
            raise ConfigError(f"{key}={value} differs from the {saved[key]} of {str(folder)!r}; set it back.")


def warn_of_another_tokenizer(folder: Path, data: DataConfig) -> None:
    """It may be the model's own with tokens added, so it is not refused."""
    own = str(folder / TOKENIZER)
    if not Path(own).is_dir() or data.tokenizer == own or data.vocab_size:  # The last is for .bin/.idx data.
        return
    if load_tokenizer(data.tokenizer).identity != load_tokenizer(own).identity:
        _log.warning(
            "data.tokenizer=%r differs from the model's own, %r. Its ids may mean other text.", data.tokenizer, own
        )
