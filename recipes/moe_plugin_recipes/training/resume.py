"""Where a run starts: afresh, from weights, or from a checkpoint that its recipe can continue."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin.groups import failing_together, gathered_objects, group_rank, world_group
from moe_plugin.lightning.checkpoint import TRAINER_FILE, is_ours, read_trainer_state
from moe_plugin.storage import damage
from moe_plugin_recipes.convert.imported import imported_settings, is_import, open_import, warn_of_another_tokenizer
from moe_plugin_recipes.convert.weights import Tensors
from moe_plugin_recipes.data import Corpus
from moe_plugin_recipes.recipe import UNRECORDED, Recipe
from moe_plugin_recipes.training.folder import RunFolder

_log = logging.getLogger(__name__)

STATE_KEY = "moe_plugin_recipe"

_STATE_KEYS = {"train": ("precision",), "parallel": ("distributed_optimizer",)}
_ORDER_KEYS = {"train": ("seed", "global_batch"), "model": ("sequence_length",)}


class OtherTokens(ConfigError):
    """The run folder's checkpoint was trained on other data."""


@dataclass(frozen=True)
class Start:
    step: int = 0
    checkpoint: Path | None = None  # to resume, with its optimizer
    weights: Path | None = None  # to take the weights from
    imported: Tensors | None = None  # or these, from `moe-plugin convert import`
    damaged: Mapping[Path, str] = field(default_factory=dict)  # newer checkpoints that were passed over, and why


def identity(recipe: Recipe, corpus: Corpus, engine: bool) -> dict[str, dict[str, Any]]:
    """The settings that give a checkpoint's weights, its optimizer state and its data position their meaning."""

    def values(keys: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
        return {f"{part}.{key}": getattr(getattr(recipe, part), key) for part in keys for key in keys[part]}

    derived = {
        "data.tokenizer's vocabulary": corpus.vocab_size,
        # Megatron's two specs save an MoE layer's norm under different keys.
        "model.backend": "transformer_engine" if engine else "torch",
    }
    return {
        "weights": recipe.weight_settings | derived,
        "optimizer": values(_STATE_KEYS),
        "order": values(_ORDER_KEYS) | recipe.position_settings | {"data": corpus.fingerprint},
    }


def candidates(recipe: Recipe, folder: RunFolder) -> list[Path]:
    """Newest first. The run folder's own checkpoints come before any other, so that a command resumes itself."""
    key = "resume_from" if recipe.train.resume_from else "init_from"
    name = getattr(recipe.train, key)
    if name and RunFolder(name).path.parent.resolve() == folder.checkpoint(0).parent.resolve():
        raise ConfigError(
            f"train.{key}={name!r} lies in this run_dir, which resumes from its newest checkpoint; remove train.{key}, "
            "or choose a new run_dir to go back to that one."
        )
    if name and not folder.checkpoint_steps():
        folder = RunFolder(name)
        if (folder.path / "metadata.json").is_file() or is_ours(folder.path):
            return [folder.path]
        if is_import(folder.path) and key == "init_from":
            return [folder.path]
        if not folder.checkpoint_steps():
            if (folder.path / "config.json").is_file():
                raise ConfigError(f"train.{key}={name!r} is a Hugging Face model; run moe-plugin convert import on it.")
            raise ConfigError(
                f"train.{key}={name!r} holds no checkpoint; give a run folder or a folder under its checkpoints/."
            )
    return [folder.checkpoint(step) for step in reversed(folder.checkpoint_steps())]


def find_start(recipe: Recipe, now: dict[str, dict[str, Any]], folder: RunFolder) -> Start:
    """Collective. It changes no file."""
    # Rank 0's view, since a network file system may show the ranks different ones.
    paths, own = gathered_objects((candidates(recipe, folder), bool(folder.checkpoint_steps())), world_group())[0]
    return start_from(recipe, now, paths, own) if paths else Start()


def start_from(recipe: Recipe, now: dict[str, dict[str, Any]], paths: list[Path], own: bool) -> Start:
    """Collective. The first intact one of `paths`, which are the run folder's `own` checkpoints or another's."""
    if gathered_objects(is_import(paths[0]), world_group())[0]:
        with failing_together(ConfigError):
            weights = open_import(paths[0], recipe)
            _warn_of_other_positions(recipe, imported_settings(paths[0]), paths[0])
            if group_rank(world_group()) == 0:
                warn_of_another_tokenizer(paths[0], recipe.data)
            return Start(imported=weights)
    path, damaged = _newest_intact(paths, own)
    if not own and recipe.train.init_from:
        state = read_trainer_state(path) if (path / TRAINER_FILE).exists() else {}
        _compare(path, state, {"weights": now["weights"]}, "set it back")
        if STATE_KEY in state:
            _warn_of_other_positions(recipe, state[STATE_KEY]["order"], path)
        elif group_rank(world_group()) == 0:
            warn_of_unknown_origin(recipe, path)
        return Start(weights=path, damaged=damaged)
    state = read_trainer_state(path)
    if own:
        _compare(path, state, now, "set it back, or choose a new run_dir")
    else:  # A branch may go on with other data.
        _compare(path, state, {part: now[part] for part in ("weights", "optimizer")}, "set it back")
        _warn_of_other_positions(recipe, state.get(STATE_KEY, {}).get("order", {}), path)
        if state["global_step"] >= recipe.train.steps:
            raise ConfigError(f"train.resume_from is at step {state['global_step']}; set train.steps above that.")
    return Start(state["global_step"], checkpoint=path, damaged=damaged)


def _newest_intact(paths: list[Path], own: bool) -> tuple[Path, dict[Path, str]]:
    damaged: dict[Path, str] = {}
    for path in paths:
        has_checksums = own or len(paths) > 1 or is_ours(path)  # Those of Megatron's own trainer have none.
        if not (has_checksums and (fault := damage(path))):
            return path, damaged
        damaged[path] = fault
    # Starting afresh would erase the log of a run that a backup can still save.
    raise ConfigError(
        f"Checkpoint {str(paths[0])!r} is damaged: {damaged[paths[0]]}. There is no intact one to take its place; "
        f"restore one, or choose {'a new run_dir' if own else 'another'}."
    )


def warn_of_unknown_origin(recipe: Recipe, path: Path) -> None:
    """For weights from Megatron's own trainer, whose routed output the default `moe.merge` would multiply by K."""
    moe = recipe.moe
    _log.warning(
        f"No recipe wrote {str(path)!r}, so check that it was trained with moe.score={moe.score}, moe.top_k="
        f"{moe.top_k}, moe.normalize={moe.normalize}, a routed scale of {moe.scales.routed:g} (moe.merge) and "
        f"model.rope_base={recipe.model.rope_base:g}. Under other settings its weights compute something else."
    )


def _warn_of_other_positions(recipe: Recipe, saved: Mapping[str, Any], path: Path) -> None:
    """A recipe that merely leaves one out would otherwise spoil the model without a word."""
    saved = {**UNRECORDED, **saved} if saved else {}
    for key, value in recipe.position_settings.items():
        if saved.get(key, value) != value and group_rank(world_group()) == 0:
            _log.warning(f"{key}={value} differs from the {saved[key]} of {str(path)!r}, which changes its outputs.")


def _compare(path: Path, state: dict[str, Any], now: dict[str, dict[str, Any]], fix: str) -> None:
    for part, values in now.items():
        recorded = state.get(STATE_KEY, {}).get(part, {})
        for key, saved in (recorded and UNRECORDED | recorded).items():
            if values.get(key, saved) == saved:
                continue
            if key == "data":
                raise OtherTokens(f"data.path gives other tokens than {str(path)!r} was trained on; {fix}.")
            raise ConfigError(f"{key}={values[key]} differs from the {saved} of {str(path)!r}; {fix}.")
