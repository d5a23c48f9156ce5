"""A checkpoint folder: Megatron's distributed checkpoint under stock keys, plus `trainer.pt` with Lightning's state."""

import contextlib
import gc
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import nn

from moe_plugin import storage
from moe_plugin.errors import ConfigError
from moe_plugin.groups import failing_together, gathered_objects, world_group
from moe_plugin.lightning.optimizer import OptimizerAdapter
from moe_plugin.megatron.checkpoint import conventions
from moe_plugin.megatron.checkpoint.optimizer_state import METADATA, OptimizerBlocks, parts_of
from moe_plugin.megatron.checkpoint.shards import SavedShards, write_shards
from moe_plugin.megatron.compat.checkpoints import stores_remainders

FORMAT_VERSION = 1
TRAINER_FILE = "trainer.pt"
_BIAS = ".router.expert_bias"


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Each expert adds dozens of short-lived objects, and each collection that they set off walks the whole model."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_garbage_collection()
def save(
    folder: Path,
    state: dict[str, Any],
    chunks: Sequence[nn.Module],
    optimizer: OptimizerAdapter | None,
    before_publish: Callable[[], None] | None = None,
) -> None:
    """Collective. `folder` appears whole or not at all."""
    with failing_together(ConfigError):
        if folder.exists() and not is_ours(folder) and (folder.is_file() or any(folder.iterdir())):
            raise ConfigError(f"{str(folder)!r} exists and is not a checkpoint, so it is left alone; save elsewhere.")
        _require_plain(state)
    _require_finite(folder, chunks)
    shards = model_shards(chunks)
    state = state | {"moe_plugin": {"version": FORMAT_VERSION, "optimizer": optimizer and _summary(optimizer)}}
    with failing_together(ConfigError):
        blocks = [] if optimizer is None else OptimizerBlocks(optimizer.inner, shards, optimizer.updates).blocks
    shards["content_metadata"] = METADATA | conventions.metadata_of(chunks)
    with storage.staged(folder, before_publish) as draft:
        write_shards(shards, blocks, draft, folder)
        with storage.writing(folder):
            if dist.get_rank() == 0:
                with open(draft / TRAINER_FILE, "wb") as file:
                    torch.save(state, file)


def _require_finite(folder: Path, chunks: Sequence[nn.Module]) -> None:
    """Such a checkpoint is of no use, and would push out one that is."""
    with failing_together(FloatingPointError):
        for chunk in chunks:
            for name, weight in chunk.named_parameters():
                if not weight.isfinite().all():
                    raise FloatingPointError(
                        f"{name} is infinite or NaN on rank {dist.get_rank()}, so {str(folder)!r} was not saved; "
                        "resume from the last checkpoint with a lower learning rate."
                    )


def _require_plain(state: dict[str, Any]) -> None:
    """Loading runs no code from this file, so what it could not read back is refused now."""
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    if names := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise ConfigError(
            f"The Trainer's state holds a {names[0]}, which a checkpoint could not load safely; keep it out of "
            "save_hyperparameters and state_dict, or allow it with torch.serialization.add_safe_globals."
        )


def is_ours(folder: Path) -> bool:
    """Whether `save` wrote it, even if a file has since been lost."""
    return (folder / TRAINER_FILE).exists() or (folder / storage.CHECKSUMS).exists()


def require_intact(folder: Path) -> None:
    """Collective. A checkpoint that Megatron's own trainer wrote has no checksums, and passes."""
    if is_ours(folder) and (fault := storage.damage(folder)):
        raise ConfigError(f"Checkpoint {str(folder)!r} is damaged: {fault}. Use an earlier one.")


def read_trainer_state(folder: Path) -> dict[str, Any]:
    if not (folder / TRAINER_FILE).is_file():
        raise ConfigError(
            f"{str(folder)!r} has no {TRAINER_FILE}; give a checkpoint folder that MegatronStrategy wrote."
        )
    state = torch.load(folder / TRAINER_FILE, map_location="cpu", weights_only=True)
    if (version := state["moe_plugin"]["version"]) > FORMAT_VERSION:
        raise ConfigError(f"{str(folder)!r} has checkpoint format {version}; upgrade moe-plugin to read it.")
    return state


@_without_garbage_collection()
def load(
    folder: Path, chunks: Sequence[nn.Module], optimizer: OptimizerAdapter | None, saved: dict[str, Any] | None
) -> None:
    """Collective. Loads the weights and, given the checkpoint's `saved` optimizer summary, the optimizer too."""
    if not dist_checkpointing.check_is_distributed_checkpoint(str(folder)):
        raise ConfigError(
            f"{str(folder)!r} is not a Megatron distributed checkpoint; give the folder with metadata.json."
        )
    stored, common = SavedShards(folder), dist_checkpointing.load_common_state_dict(str(folder))
    shards, state = _fitted(model_shards(chunks), stored.tensors, folder), None
    with failing_together(ConfigError):
        conventions.check_model(chunks, dist_checkpointing.load_content_metadata(preloaded_state_dict=common) or {})
        if optimizer is not None and saved is not None:
            for key, live in _kind(optimizer).items():
                if saved.get(key, live) != live:
                    raise ConfigError(
                        f"{key}={live} cannot resume optimizer state saved with {key}={saved[key]}; set it back."
                    )
            state = OptimizerBlocks(optimizer.inner, shards, saved["updates"])
        loaded = stored.read(shards, state.blocks if state else [], common)
    for index, chunk in enumerate(chunks):
        chunk.load_state_dict(loaded[_chunk_key(index, len(chunks))])
    if optimizer is None:
        return
    if state is None or saved is None:
        optimizer.inner.reload_model_params()
        return
    state.restore()
    optimizer.updates = saved["updates"]
    for part in parts_of(optimizer.inner):
        if saved["grad_scaler"] and part.grad_scaler:
            part.grad_scaler.load_state_dict(saved["grad_scaler"])


def model_shards(chunks: Sequence[nn.Module]) -> dict[str, Any]:
    metadata = METADATA | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    return {_chunk_key(i, len(chunks)): c.sharded_state_dict(metadata=metadata) for i, c in enumerate(chunks)}  # type: ignore[operator]


def _chunk_key(index: int, chunks: int) -> str:
    return "model" if chunks == 1 else f"model{index}"


def _summary(optimizer: OptimizerAdapter) -> dict[str, Any]:
    scaler = optimizer.grad_scaler
    return _kind(optimizer) | {"updates": optimizer.updates, "grad_scaler": scaler and scaler.state_dict()}


def _kind(optimizer: OptimizerAdapter) -> dict[str, Any]:
    """The settings that decide which tensors the optimizer's state has, and what they mean."""
    config = optimizer.inner.config
    kind = {key: getattr(config, key) for key in ("optimizer", "use_distributed_optimizer", "fp16", "bf16")}
    return kind | {"store_param_remainders": stores_remainders(config)}


def _fitted(shards: dict[str, Any], stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`shards`, less a bias that the checkpoint lacks and so starts at zero. Any other mismatch stops every rank."""
    # The experts of a layer, or of all layers, are many entries with one key and one global shape.
    one_a_key = {s.key: s for s in nested_values(shards) if isinstance(s, ShardedTensor | ShardedTensorFactory)}
    built = [s.build() if isinstance(s, ShardedTensorFactory) else s for s in one_a_key.values()]
    mine = {
        s.key: (s.global_shape, s.allow_shape_mismatch) for s in nested_values(built) if isinstance(s, ShardedTensor)
    }
    wanted = {key: shape for shapes in gathered_objects(mine, world_group()) for key, shape in shapes.items()}
    for key in sorted(stored.keys() - wanted.keys()):
        if key.endswith(_BIAS):
            raise ConfigError(
                f"{str(folder)!r} has a selection bias that this model would lose; set <section>bias.frozen=true."
            )
        if not key.startswith(("optimizer.", "chained_")):
            raise ConfigError(f"{str(folder)!r} has {key}, and this model does not; use the saved model's shape.")
    for key, (shape, flexible) in sorted(wanted.items()):
        found = tuple(stored[key].size) if key in stored else None
        if not (key.endswith(_BIAS) if found is None else flexible or found == tuple(shape)):
            raise ConfigError(
                f"{key} is {tuple(shape)} here and {found} in {str(folder)!r}; use the saved model's shape."
            )
    keep = lambda shard: not shard.key.endswith(_BIAS) or shard.key in stored  # noqa: E731
    return {
        name: {k: s for k, s in chunk.items() if not hasattr(s, "key") or keep(s)} for name, chunk in shards.items()
    }
