"""A job of Megatron's trainer, as a recipe and weights that can be evaluated."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.imported import require_settings
from moe_plugin_recipes.convert.weights import DTYPES, EMBEDDING, Tensors, has_bias, main_dtype
from moe_plugin_recipes.export.sources import open_source
from moe_plugin_recipes.loading import load_recipe
from moe_plugin_recipes.recipe import Recipe


def open_job(folder: Path, overrides: Sequence[str]) -> tuple[Recipe, Tensors]:
    source = open_source(folder, None)
    weights, job = source.weights, source.recipe
    precision: Any = next(name for name, dtype in DTYPES.items() if dtype == main_dtype(weights))
    job = replace(
        job,
        # The rows that pad the vocabulary took part in the job's softmax.
        model=replace(job.model, vocab_size=weights.shapes[EMBEDDING][0]),
        moe=replace(job.moe, bias=replace(job.moe.bias, frozen=has_bias(weights))),
        data=replace(job.data, tokenizer=source.tokenizer or job.data.tokenizer),
        train=replace(job.train, precision=precision, micro_batch=1),
    )
    recipe = load_recipe(str(folder), overrides, base=job)
    given, recorded = (each.weight_settings | each.position_settings for each in (recipe, job))
    require_settings(given, recorded, weights.folder)
    if not recipe.data.validation_paths:  # Megatron splits data in its own way, so ours would hold out trained text.
        raise ConfigError(f"{str(folder)!r} is a job of Megatron's trainer; give data.validation_path to evaluate it.")
    keys = {override.partition("=")[0] for override in overrides}
    if source.tokenizer is None and keys.isdisjoint(("data.tokenizer", "data.vocab_size")):
        raise ConfigError(
            f"{str(folder)!r} names no Hugging Face tokenizer; give data.tokenizer or, for token files, "
            f"data.vocab_size={job.model.vocab_size}."
        )
    return recipe, weights
