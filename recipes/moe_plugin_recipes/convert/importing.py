"""A Hugging Face folder → an import's folder."""

import logging
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.architectures import Architecture
from moe_plugin_recipes.convert.config_json import read_config, read_fp8_block
from moe_plugin_recipes.convert.files import new_folder, write_json
from moe_plugin_recipes.convert.imported import IMPORT_VERSION, MANIFEST, TOKENIZER, WEIGHTS
from moe_plugin_recipes.convert.shards import FP8_SCALE, Shards, write_shards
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
    architecture, sections, shards = open_model(source)
    biased = architecture.router == "sigmoid"
    write_import(source, target, sections, shards.read, tokenizer, f"Imported a {architecture.model_class}", biased)


def open_model(source: Path) -> tuple[Architecture, dict[str, Any], Shards]:
    """The architecture, the recipe's sections that describe the model, and its tensors, which agree with those."""
    if not (config := source / "config.json").is_file():
        raise ConfigError(f"{str(source)!r} has no config.json; give a model's folder, as `hf download` makes one.")
    architecture, sections = read_config(config)
    recipe, fp8_block = recipe_of(sections, source), read_fp8_block(config)
    shards, tied, sigmoid = Shards(source, fp8_block), recipe.model.tie_embeddings, architecture.router == "sigmoid"
    weights = (weight for block in blocks(recipe, sections["model"]["vocab_size"], sigmoid) for weight in block)
    expected = ((name, (rows, *weight.columns)) for weight in weights for name, rows in weight.parts.items())
    # Older files hold the rotary frequencies, which transformers computes afresh, as we do.
    unused = [r"\.rotary_emb\.inv_freq$", *[f"^{_HEAD}$"] * tied, *[f"{FP8_SCALE}$"] * bool(fp8_block)]
    if (predictor := f"model.layers.{recipe.model.layers}.") + "eh_proj.weight" in shards.shapes:
        _log.warning("The multi-token prediction layer is left out. The model's own logits do not depend on it.")
        unused.append("^" + re.escape(predictor))
    require_shapes(shards, expected, "config.json", "|".join(unused))
    if tied and _HEAD in shards.shapes and not torch.equal(shards.read(_HEAD), shards.read(_EMBEDDING)):
        raise ConfigError(
            f"{_HEAD} differs from the embedding in {str(source)!r}; set tie_word_embeddings to false in config.json."
        )
    if fp8_block:
        _log.warning("The FP8 weights are multiplied by their scales, and rounded to bf16.")
    return architecture, sections, shards


def recipe_of(sections: dict[str, Any], source: Path) -> Recipe:
    try:
        return build_recipe({"run_dir": "run", **sections})
    except ConfigError as error:
        raise ConfigError(f"{str(source / 'config.json')!r} gives a recipe that cannot train: {error}") from None


def write_import(
    source: Path,
    target: Path,
    sections: dict[str, Any],
    read: Callable[[str], Tensor],
    tokenizer: str | None,
    summary: str,
    biased: bool = False,
) -> None:
    """`read` gives each tensor by its Hugging Face name."""
    recipe, vocab_size = recipe_of(sections, source), sections["model"]["vocab_size"]
    if tokenizer is None and (source / "tokenizer.json").exists():
        tokenizer = str(source)
    with new_folder(target, last=MANIFEST) as draft:
        if tokenizer is not None:
            (draft / TOKENIZER).mkdir()
            ids = write_tokenizer(tokenizer, draft / TOKENIZER, vocab_size, original=str(source))
            write_json(draft / TOKENIZER / TOKEN_IDS, ids)
        (draft / WEIGHTS).mkdir()
        joined = ({w.name: w.join(map(read, w.parts)) for w in block} for block in blocks(recipe, vocab_size, biased))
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
    _log.info("%s. Train it with: %s", summary, command)


def _recipe_values(sections: dict[str, Any], tokenizer: str | None, precision: str) -> dict[str, Any]:
    here = "${recipe_folder}"  # With fixed paths, a copy of the folder would resume the original's run.
    return {
        "version": RECIPE_VERSION,
        "run_dir": f"{here}/run",
        **sections,
        "data": {"tokenizer": "???" if tokenizer is None else f"{here}/{TOKENIZER}"},
        "train": {"init_from": here, "precision": precision, "lr": 1e-5, "micro_batch": 1},
    }
