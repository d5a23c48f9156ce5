"""An import's folder: `import.json`, `weights/` under our names, `tokenizer/` and `recipe.yaml`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.files import read_json
from moe_plugin_recipes.convert.shards import Shards
from moe_plugin_recipes.convert.weights import blocks, require_shapes
from moe_plugin_recipes.recipe import Recipe

IMPORT_VERSION = 1
MANIFEST, WEIGHTS, TOKENIZER = "import.json", "weights", "tokenizer"


def is_import(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def open_import(folder: Path, recipe: Recipe) -> Shards:
    """The weights, once it is sure that they are whole and that `recipe` gives them their original meaning."""
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("version")) != IMPORT_VERSION or not isinstance(manifest.get("settings"), dict):
        raise ConfigError(f"{str(folder)!r} has import format {version}; upgrade moe-plugin, or import it again.")
    require_settings(recipe, manifest["settings"], folder)
    weights = Shards(folder / WEIGHTS)
    expected = ((w.name, w.shape) for block in blocks(recipe, recipe.model.vocab_size or 0) for w in block)
    require_shapes(weights, expected, "the recipe")
    return weights


def require_settings(recipe: Recipe, saved: Mapping[str, Any], folder: Path) -> None:
    for key, value in recipe.weight_settings.items():
        if saved.get(key, value) != value:
            raise ConfigError(f"{key}={value} differs from the {saved[key]} of {str(folder)!r}; set it back.")
