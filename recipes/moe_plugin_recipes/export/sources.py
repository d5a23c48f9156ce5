"""What an export starts from: an import, a run of a recipe, or a job of Megatron's trainer."""

import logging
from dataclasses import dataclass
from pathlib import Path

from moe_plugin import ConfigError
from moe_plugin.lightning.checkpoint import is_ours, read_trainer_state, require_intact
from moe_plugin_recipes.convert.checkpoint import Checkpoint
from moe_plugin_recipes.convert.imported import (
    TOKENIZER,
    imported_settings,
    is_import,
    open_import,
    require_settings,
    with_moved_tokenizer,
)
from moe_plugin_recipes.convert.weights import EMBEDDING, SELECTION_BIAS, Tensors, blocks, require_shapes
from moe_plugin_recipes.export.megatron_job import (
    Arguments,
    JobWeights,
    job_recipe,
    job_tokenizer,
    newest_checkpoint,
    with_record,
)
from moe_plugin_recipes.loading import load_recipe
from moe_plugin_recipes.recipe import UNRECORDED, Recipe
from moe_plugin_recipes.training.folder import RunFolder
from moe_plugin_recipes.training.resume import STATE_KEY, warn_of_unknown_origin

_log = logging.getLogger(__name__)

# A run's recipe fits the ranks that its launcher gave it, and this is one process.
_ALONE = ("parallel=null", "moe.dispatcher=auto", "moe.capacity.max_tokens=null")


@dataclass(frozen=True)
class Source:
    weights: Tensors
    recipe: Recipe  # what the weights compute
    tokenizer: str | None


def is_job(folder: Path) -> bool:
    """Whether it is the `--save` folder of Megatron's trainer, or one of its checkpoints."""
    if (folder / ".metadata").is_file():
        return not is_ours(folder) and bool(Checkpoint(folder).common_state()["args"])
    return newest_checkpoint(folder) is not None


def open_source(folder: Path, recipe_file: str | None) -> Source:
    if is_import(folder):
        return _open_import(folder, recipe_file)
    run = RunFolder(str(folder))
    if steps := run.checkpoint_steps():
        folder = run.checkpoint(steps[-1])
    elif is_ours(folder) or (folder / ".metadata").is_file():
        run = RunFolder(str(folder.resolve().parent.parent))
    elif newest := newest_checkpoint(folder):
        folder = newest
    else:
        raise ConfigError(
            f"{str(folder)!r} holds no checkpoint; give a run folder, a --save folder, or a checkpoint of either."
        )
    require_intact(folder)
    weights = Checkpoint(folder)
    common = weights.common_state()
    metadata = common.get("content_metadata") or {}
    if arguments := common.get("args"):
        source = _open_job(weights, Arguments(**arguments), metadata, recipe_file)
    elif recipe_file or run.recipe.is_file():
        recipe = with_moved_tokenizer(load_recipe(recipe_file or str(run.recipe), _ALONE), run.path)
        source = _open_run(weights, recipe, metadata)
    else:
        raise ConfigError(f"{str(folder)!r} is not in a run folder; give its run's recipe.yaml with --recipe.")
    rows = max(weights.shapes.get(EMBEDDING, (0,))[0], source.recipe.model.vocab_size or 0)
    expected = ((weight.name, weight.shape) for block in blocks(source.recipe, rows) for weight in block)
    optional = rf"{SELECTION_BIAS}|\.qb_bin_bounds$|^mtp\."  # The bounds serve only the bias's next update.
    require_shapes(source.weights, expected, "the job's flags" if arguments else "the recipe", optional)
    return source


def _open_import(folder: Path, recipe_file: str | None) -> Source:
    recipe = load_recipe(recipe_file or str(folder / "recipe.yaml"), [*_ALONE, "data=null"])
    require_settings(recipe.position_settings, imported_settings(folder), folder)
    if RunFolder(recipe.run_dir).checkpoint_steps():
        _log.warning("These are the weights as imported; the trained ones are in %s.", recipe.run_dir)
    return Source(
        open_import(folder, recipe), recipe, str(folder / TOKENIZER) if (folder / TOKENIZER).is_dir() else None
    )


def _open_run(weights: Checkpoint, recipe: Recipe, metadata: dict) -> Source:
    folder = weights.folder
    # The run's own record shows whether recipe.yaml has been edited or swapped since.
    if saved := is_ours(folder) and read_trainer_state(folder).get(STATE_KEY):
        settings = UNRECORDED | saved["weights"] | saved["order"]
        require_settings(recipe.weight_settings | recipe.position_settings, settings, folder)
    else:
        recipe = _preferred(with_record(recipe, metadata), recipe)
        warn_of_unknown_origin(recipe, folder)
    unnamed = recipe.data.tokenizer == "bytes" and recipe.data.vocab_size not in (None, 256)  # .bin/.idx data
    return Source(weights, recipe, None if unnamed else recipe.data.tokenizer)


def _open_job(weights: Checkpoint, arguments: Arguments, metadata: dict, recipe_file: str | None) -> Source:
    recipe, tokenizer = job_recipe(arguments, metadata, weights.folder), job_tokenizer(arguments)
    if any(name.startswith("mtp.") for name in weights.shapes):
        _log.warning("The multi-token prediction layers are left out. The model's own logits do not depend on them.")
    if arguments.moe_expert_capacity_factor is not None:
        _log.warning("No route is dropped here, unlike in the job with its --moe-expert-capacity-factor.")
    if recipe_file:
        given = load_recipe(recipe_file, _ALONE)
        recipe = _preferred(recipe, given)
        if tokenizer is None and given.data.tokenizer != "bytes":  # That default says nothing about the job's data.
            tokenizer = given.data.tokenizer
    return Source(JobWeights(weights, arguments), recipe, tokenizer)


def _preferred(recorded: Recipe, given: Recipe) -> Recipe:
    """Returns `recorded`, and says where the user's recipe disagrees with it."""
    theirs, ours = (recipe.weight_settings | recipe.position_settings for recipe in (given, recorded))
    if differences := [f"{key}={value}" for key, value in ours.items() if theirs[key] != value]:
        _log.warning("The checkpoint's own record is used in place of the recipe: %s.", ", ".join(differences))
    return recorded
