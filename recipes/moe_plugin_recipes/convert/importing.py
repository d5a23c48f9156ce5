"""A Hugging Face folder → an import's folder."""

import logging
import shlex
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.config_json import read_config
from moe_plugin_recipes.convert.files import new_folder, write_json
from moe_plugin_recipes.convert.imported import IMPORT_VERSION, MANIFEST, TOKENIZER, WEIGHTS
from moe_plugin_recipes.convert.shards import Shards, write_shards
from moe_plugin_recipes.convert.tokenizer import TOKEN_IDS, write_tokenizer
from moe_plugin_recipes.convert.weights import DTYPES, blocks, main_dtype, require_shapes
from moe_plugin_recipes.loading import build_recipe
from moe_plugin_recipes.recipe import RECIPE_VERSION, Recipe

_log = logging.getLogger(__name__)

_PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
_HEADER = """\
# Written by moe-plugin convert. Set data.path, the layout and the schedule for your job.
# ${recipe_folder} is the folder of this file. In a copy elsewhere, put the import's path in its place.
"""
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def import_model(source: Path, target: Path, tokenizer: str | None = None) -> None:
    if not (source / "config.json").is_file():
        raise ConfigError(f"{str(source)!r} has no config.json; give a model's folder, as `hf download` makes one.")
    architecture, sections = read_config(source / "config.json")
    try:
        recipe = build_recipe({"run_dir": str(target), **sections})
    except ConfigError as error:
        raise ConfigError(f"{str(source / 'config.json')!r} gives a recipe that cannot train: {error}") from None
    vocab_size = sections["model"]["vocab_size"]
    shards = _checked_shards(source, recipe, vocab_size)
    if tokenizer is None and (source / "tokenizer.json").exists():
        tokenizer = str(source)
    with new_folder(target, last=MANIFEST) as draft:
        if tokenizer is not None:
            (draft / TOKENIZER).mkdir()
            ids = write_tokenizer(tokenizer, draft / TOKENIZER, vocab_size, original=str(source))
            write_json(draft / TOKENIZER / TOKEN_IDS, ids)
        (draft / WEIGHTS).mkdir()
        joined = ({w.name: w.join(map(shards.read, w.parts)) for w in block} for block in blocks(recipe, vocab_size))
        write_shards(draft / WEIGHTS, joined, recipe.model.layers + 2)
        settings = recipe.weight_settings | recipe.position_settings
        write_json(draft / MANIFEST, {"version": IMPORT_VERSION, "settings": settings})
        values = _recipe_values(sections, tokenizer, _PRECISIONS[main_dtype(Shards(draft / WEIGHTS))])
        (draft / "recipe.yaml").write_text(_HEADER + OmegaConf.to_yaml(values), encoding="utf-8")
    if tokenizer is None:
        _log.warning(
            "%r has no tokenizer.json, so training needs data.tokenizer, and the model's generation settings are not "
            "kept. --tokenizer gives it one, and keeps them.",
            str(source),
        )
    command = f"moe-plugin train {shlex.quote(str(target / 'recipe.yaml'))} data.path=..."
    _log.info("Imported a %s. Train it with: %s", architecture.model_class, command)


def _checked_shards(source: Path, recipe: Recipe, vocab_size: int) -> Shards:
    shards, tied = Shards(source), recipe.model.tie_embeddings
    weights = (weight for block in blocks(recipe, vocab_size) for weight in block)
    expected = ((name, (rows, *weight.columns)) for weight in weights for name, rows in weight.parts.items())
    # Older files hold the rotary frequencies, which transformers computes afresh, as we do.
    require_shapes(shards, expected, "config.json", r"\.rotary_emb\.inv_freq$" + f"|^{_HEAD}$" * tied)
    if tied and _HEAD in shards.shapes and not torch.equal(shards.read(_HEAD), shards.read(_EMBEDDING)):
        raise ConfigError(
            f"{_HEAD} differs from the embedding in {str(source)!r}; set tie_word_embeddings to false in config.json."
        )
    return shards


def _recipe_values(sections: dict[str, Any], tokenizer: str | None, precision: str) -> dict[str, Any]:
    here = "${recipe_folder}"  # With fixed paths, a copy of the folder would resume the original's run.
    return {
        "version": RECIPE_VERSION,
        "run_dir": f"{here}/run",
        **sections,
        "data": {"tokenizer": "???" if tokenizer is None else f"{here}/{TOKENIZER}"},
        "train": {"init_from": here, "precision": precision, "lr": 1e-5, "micro_batch": 1},
    }
