"""A run's checkpoint, or an import, → a Hugging Face folder."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from moe_plugin import ConfigError
from moe_plugin.lightning.checkpoint import is_ours, read_trainer_state, require_intact
from moe_plugin_recipes.convert.architectures import Architecture, architecture_for
from moe_plugin_recipes.convert.checkpoint import Checkpoint
from moe_plugin_recipes.convert.config_json import config_of
from moe_plugin_recipes.convert.files import new_folder, write_json
from moe_plugin_recipes.convert.imported import TOKENIZER, imported_settings, is_import, open_import, require_settings
from moe_plugin_recipes.convert.shards import mixtral_name, write_shards
from moe_plugin_recipes.convert.tokenizer import write_tokenizer
from moe_plugin_recipes.convert.weights import DTYPES, EMBEDDING, Tensors, Weight, blocks, main_dtype, require_shapes
from moe_plugin_recipes.loading import load_recipe
from moe_plugin_recipes.recipe import Recipe
from moe_plugin_recipes.training.folder import RunFolder
from moe_plugin_recipes.training.resume import STATE_KEY, warn_of_unknown_origin

_log = logging.getLogger(__name__)

_BIAS = r"\.router\.expert_bias$"
# A run's recipe fits the ranks that its launcher gave it, and this is one process.
_ALONE = ("parallel=null", "moe.dispatcher=auto", "moe.capacity.max_tokens=null")


def export_model(
    source: Path,
    target: Path,
    *,
    architecture: str | None = None,
    dtype: str | None = None,
    recipe: str | None = None,
    tokenizer: str | None = None,
) -> None:
    weights, trained, own_tokenizer = (_open_import if is_import(source) else _open_run)(source, recipe)
    chosen = architecture_for(trained, architecture)
    for name in sorted(weights.shapes):
        if re.search(_BIAS, name) and weights.read(name).any():
            raise ConfigError(
                f"{name} is not zero, and {chosen.name} has no selection bias; without it, tokens would go to other "
                "experts. Only a model trained with moe.bias.rate=0 can be exported."
            )
    # Without `model.vocab_size`, the padding's rows took part in the softmax, so they stay.
    vocab_size = trained.model.vocab_size or weights.shapes[EMBEDDING][0]
    exported = chosen.completed(trained)
    exported = dataclasses.replace(exported, model=dataclasses.replace(exported.model, vocab_size=vocab_size))
    precision = DTYPES[dtype] if dtype else None
    config = config_of(exported, chosen, str(precision or main_dtype(weights)).removeprefix("torch."))
    config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))  # Or the architecture's own would apply.
    with new_folder(target, last="config.json") as draft:
        if tokenizer := tokenizer or own_tokenizer:
            config |= write_tokenizer(tokenizer, draft, vocab_size, original=own_tokenizer)
        shards = (dict(_tensors(block, weights, trained, chosen, precision)) for block in blocks(exported, vocab_size))
        write_shards(draft, shards, trained.model.layers + 2)
        write_json(draft / "config.json", config)
    _log.info("Exported %s as a %s to %s", weights.folder, chosen.model_class, target)
    _warn_of_differences(trained, has_tokenizer=bool(tokenizer))


def _open_import(source: Path, recipe_file: str | None) -> tuple[Tensors, Recipe, str | None]:
    recipe = load_recipe(recipe_file or str(source / "recipe.yaml"), [*_ALONE, "data=null"])
    require_settings(recipe.position_settings, imported_settings(source), source)
    if RunFolder(recipe.run_dir).checkpoint_steps():
        _log.warning("These are the weights as imported; the trained ones are in %s.", recipe.run_dir)
    return open_import(source, recipe), recipe, str(source / TOKENIZER) if (source / TOKENIZER).is_dir() else None


def _open_run(source: Path, recipe_file: str | None) -> tuple[Tensors, Recipe, str | None]:
    run = RunFolder(str(source))
    if steps := run.checkpoint_steps():
        source = run.checkpoint(steps[-1])
    elif is_ours(source) or (source / ".metadata").is_file():
        run = RunFolder(str(source.resolve().parent.parent))
    else:
        raise ConfigError(f"{str(source)!r} holds no checkpoint; give a run folder or a folder under its checkpoints/.")
    if recipe_file is None and not run.recipe.is_file():
        raise ConfigError(f"{str(source)!r} is not in a run folder; give its run's recipe.yaml with --recipe.")
    recipe = load_recipe(recipe_file or str(run.recipe), _ALONE)
    require_intact(source)
    # The run's own record shows whether recipe.yaml has been edited or swapped since.
    if saved := is_ours(source) and read_trainer_state(source).get(STATE_KEY):
        require_settings(recipe.weight_settings | recipe.position_settings, saved["weights"] | saved["order"], source)
    else:
        warn_of_unknown_origin(recipe, source)
    weights = Checkpoint(source)
    rows = max(weights.shapes.get(EMBEDDING, (0,))[0], recipe.model.vocab_size or 0)
    require_shapes(weights, ((w.name, w.shape) for block in blocks(recipe, rows) for w in block), "the recipe", _BIAS)
    unnamed = recipe.data.tokenizer == "bytes" and recipe.data.vocab_size not in (None, 256)  # .bin/.idx data
    return weights, recipe, None if unnamed else recipe.data.tokenizer


def _tensors(
    block: list[Weight], weights: Tensors, trained: Recipe, architecture: Architecture, dtype: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    """Without a `dtype`, each weight keeps its own."""
    usual = main_dtype(weights)
    for weight in block:
        stored = weight.name in weights.shapes
        whole = weights.read(weight.name)[: weight.shape[0]] if stored else torch.zeros(weight.shape, dtype=usual)
        wanted = dtype or whole.dtype
        if (scale := _merge_scale(weight.name, trained)) != 1:
            whole = whole.float() * scale
        whole = whole.to(wanted)
        if not all(bound.isfinite() for bound in whole.aminmax()):
            raise ConfigError(f"{weight.name} is not finite in {wanted}; try --dtype fp32, or an earlier checkpoint.")
        for name, part in weight.split(whole).items():
            yield mixtral_name(name) if architecture.name == "mixtral" else name, part


def _merge_scale(name: str, trained: Recipe) -> float:
    """The constant gain on the output of the down projection `name`, which the architectures have no setting for."""
    if re.search(r"\.experts\.\d+\.linear_fc2", name):
        return trained.moe.scales.routed
    if ".shared_experts.linear_fc2" in name:
        return trained.moe.scales.shared * (1 if trained.moe.shared_gate else 2)  # A gate of zeros gives one half.
    return 1


def _warn_of_differences(trained: Recipe, has_tokenizer: bool) -> None:
    moe = trained.moe
    if moe.scales.routed != 1 or (moe.shared_width and (moe.scales.shared != 1 or not moe.shared_gate)):
        _log.warning(
            "The merge scales were folded into the down projections, which keeps outputs but not training. In 16 bits, "
            "a scale that is not a power of two rounds them; --dtype fp32 avoids that."
        )
    if moe.capacity.policy != "dropless":
        _log.warning("The export drops no routes, unlike the run's moe.capacity.policy=%s.", moe.capacity.policy)
    if not has_tokenizer:
        _log.warning("The model names no tokenizer, so the export has none; --tokenizer adds one.")
