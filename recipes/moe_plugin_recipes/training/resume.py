"""Where a run starts: afresh, from weights, or from a checkpoint that its recipe can continue."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin.lightning.checkpoint import TRAINER_FILE, read_trainer_state
from moe_plugin_recipes.data import Corpus
from moe_plugin_recipes.recipe import Recipe
from moe_plugin_recipes.training.folder import RunFolder

STATE_KEY = "moe_plugin_recipe"

_MODEL_KEYS = {
    "model": ("layers", "hidden_size", "heads", "kv_heads", "dense_layers", "qk_norm", "tie_embeddings"),
    "moe": (
        *("num_experts", "top_k", "expert_width", "shared_width", "shared_gate", "activation"),
        *("score", "normalize", "num_groups", "group_top_k", "group_score_k"),
    ),
}
_STATE_KEYS = {"train": ("precision",), "parallel": ("distributed_optimizer",)}
_ORDER_KEYS = {"train": ("seed", "global_batch"), "model": ("sequence_length", "rope_base")}


@dataclass(frozen=True)
class Start:
    step: int = 0
    checkpoint: Path | None = None  # to resume, with its optimizer
    weights: Path | None = None  # to take the weights from


def identity(recipe: Recipe, corpus: Corpus, engine: bool) -> dict[str, dict[str, Any]]:
    """The settings that give a checkpoint's weights, its optimizer state and its data position their meaning."""

    def values(keys: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
        return {f"{part}.{key}": getattr(getattr(recipe, part), key) for part in keys for key in keys[part]}

    derived = {
        "moe.merge": vars(recipe.moe.scales),
        "data.tokenizer's vocabulary": corpus.vocab_size,
        # Megatron's two specs save an MoE layer's norm under different keys.
        "model.backend": "transformer_engine" if engine else "torch",
    }
    return {
        "weights": values(_MODEL_KEYS) | derived,
        "optimizer": values(_STATE_KEYS),
        "order": values(_ORDER_KEYS) | {"data": corpus.fingerprint},
    }


def find_start(recipe: Recipe, now: dict[str, dict[str, Any]], folder: RunFolder) -> Start:
    """The run folder's own newest checkpoint comes first, so that running a command again resumes it."""
    if steps := folder.checkpoint_steps():
        return _resumed(folder.checkpoint(steps[-1]), now, "set it back, or choose a new run_dir")
    if recipe.train.resume_from:
        fixed = {part: now[part] for part in ("weights", "optimizer")}  # A branch may go on with other data.
        start = _resumed(_checkpoint_in("train.resume_from", recipe.train.resume_from), fixed, "set it back")
        if start.step >= recipe.train.steps:
            raise ConfigError(f"train.resume_from is at step {start.step}; set train.steps above that.")
        return start
    if not recipe.train.init_from:
        return Start()
    path = _checkpoint_in("train.init_from", recipe.train.init_from)
    if (path / TRAINER_FILE).exists():
        _compare(path, read_trainer_state(path), {"weights": now["weights"]}, "set it back")
    return Start(weights=path)


def _resumed(path: Path, now: dict[str, dict[str, Any]], fix: str) -> Start:
    state = read_trainer_state(path)
    _compare(path, state, now, fix)
    return Start(state["global_step"], checkpoint=path)


def _compare(path: Path, state: dict[str, Any], now: dict[str, dict[str, Any]], fix: str) -> None:
    for part, values in now.items():
        for key, saved in state.get(STATE_KEY, {}).get(part, {}).items():
            if values[key] == saved:
                continue
            if key == "data":
                raise ConfigError(f"data.path gives other tokens than {str(path)!r} was trained on; {fix}.")
            raise ConfigError(f"{key}={values[key]} differs from the {saved} of {str(path)!r}; {fix}.")


def _checkpoint_in(key: str, name: str) -> Path:
    """A checkpoint folder itself, or the newest of a run folder."""
    folder = RunFolder(name)
    if (folder.path / "metadata.json").is_file():
        return folder.path
    if steps := folder.checkpoint_steps():
        return folder.checkpoint(steps[-1])
    raise ConfigError(f"{key}={name!r} holds no checkpoint; give a run folder or a folder under its checkpoints/.")
