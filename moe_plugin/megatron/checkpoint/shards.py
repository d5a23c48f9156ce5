"""Writes and reads Megatron's `torch_dist` checkpoint format through PyTorch's planner interface.

Megatron's own calls do not serve a long run. Its save leaves the other ranks waiting when a write of rank 0's fails,
and in 0.16 starts helper processes that die of a SIGTERM to the job. And the planners that it uses compare every two
shards of a key, which takes minutes when all layers' experts share one key.
"""

import collections
import functools
import io
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, merge, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, apply_factory_merges, is_main_replica
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess, save_preprocess
from megatron.core.dist_checkpointing.utils import extract_sharded_base, force_all_tensors_to_non_fp8
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, TensorWriteData, WriteItemType
from typing_extensions import override

from moe_plugin.errors import ConfigError
from moe_plugin.megatron.checkpoint.blocks import Block, block_of, cover_exactly, overlap, runs
from moe_plugin.megatron.compat.checkpoints import common_state_object
from moe_plugin.storage import os_error_behind, writing

# Small blocks are written together up to this size, since each write and read has a fixed cost. A rank that needs a
# part of a written block must read all of it.
_RUN_BYTES = 4 * 2**20


def write_shards(shards: dict[str, Any], blocks: Sequence[Block], draft: Path, folder: Path) -> None:
    """Collective. Writes a sharded state dict, and further `blocks`, into the `draft` that is to become `folder`."""
    force_all_tensors_to_non_fp8(shards)
    sharded, common = save_preprocess(shards, validate_access_integrity=False)  # `_SavePlanner` checks that.
    leaves = list(nested_values(sharded))
    with writing(folder):
        if dist.get_rank() == 0:
            save_config(CheckpointingConfig("torch_dist", 1), str(draft))
            if (as_object := common_state_object(common)) is not None:
                leaves.append(as_object)
            else:
                with open(draft / "common.pt", "wb") as file:  # Given a path, PyTorch would drop a failure's errno.
                    torch.save(common, file)
    mine = [block_of(leaf) for leaf in leaves if isinstance(leaf, ShardedTensor)]
    objects = [leaf for leaf in leaves if isinstance(leaf, ShardedObject) and is_main_replica(leaf.replica_id)]
    planner = _SavePlanner([*mine, *blocks], {leaf.unique_key: leaf.data for leaf in objects})
    with writing(folder):
        try:
            dcp.save({}, storage_writer=_Writer(draft), planner=planner)
        except dcp.CheckpointException as failed:  # PyTorch has told every rank.
            error, _ = next(iter(failed.failures.values()))
            raise error from failed


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, blocks: Sequence[Block], objects: dict[str, Any]) -> None:
        super().__init__()
        self._keys, self._objects = {block.key for block in blocks}, objects
        self._runs = list(runs((block for block in blocks if block.writes), _RUN_BYTES))
        self._by_place = {(run[0].key, run[0].offset): run for run in self._runs}

    @override
    def create_local_plan(self) -> dcp.SavePlan:
        items = [dcp.WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in self._objects]
        for run in self._runs:
            first = run[0]
            chunk = dcp.ChunkStorageMetadata(torch.Size(first.offset), _size_of(run))
            data = TensorWriteData(chunk, TensorProperties(first.data.dtype), torch.Size(first.global_shape))
            items.append(dcp.WriteItem(MetadataIndex(first.key, first.offset), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items, planner_data=self._keys)

    @override
    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        plans, metadata = create_default_global_save_plan(all_plans)
        for key in sorted(set().union(*(plan.planner_data for plan in all_plans))):
            saved: Any = metadata.state_dict_metadata.get(key)
            if saved is None or not cover_exactly(saved.size, [(chunk.offsets, chunk.sizes) for chunk in saved.chunks]):
                raise ConfigError(
                    f"The ranks' shards of {key} overlap or leave a gap, so nothing was saved; check the offsets and "
                    "replica ids in its module's sharded_state_dict."
                )
        return plans, metadata

    @override
    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        key, offset = write_item.index.fqn, write_item.index.offset
        if offset is None:
            value = self._objects[key]
            return io.BytesIO(_serialized_none() if value is None else _serialized(value))
        run = self._by_place[key, tuple(offset)]
        data = run[0].data.contiguous() if len(run) == 1 else torch.stack([block.data for block in run])
        return data.view(_size_of(run))


def _size_of(run: list[Block]) -> torch.Size:
    size = list(run[0].size)
    if len(run) > 1:
        size[run[0].leading_axes - 1] = len(run)
    return torch.Size(size)


def _serialized(value: Any) -> bytes:
    torch.save([value], stream := io.BytesIO())  # Megatron stores an object as a list of one.
    return stream.getvalue()


@functools.cache
def _serialized_none() -> bytes:
    """Each expert has two extra states, and without FP8 all of them are None."""
    return _serialized(None)


class _Writer(dcp.FileSystemWriter):
    @override
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # An error travels to the other ranks without its context.
            raise os_error_behind(error) or error from None


class SavedShards:
    """A checkpoint that is open for reading. Each rank reads what it needs, without the others."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._reader = folder, dcp.FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)
        self._saved = metadata.state_dict_metadata
        self.tensors = {key: it for key, it in self._saved.items() if isinstance(it, dcp.TensorStorageMetadata)}

    @torch.no_grad()
    def read(self, shards: dict[str, Any], blocks: Sequence[Block], common: dict[str, Any]) -> dict[str, Any]:
        """Fills `blocks` in place. Returns the `common` state with the values of the sharded state dict `shards`."""
        force_all_tensors_to_non_fp8(shards)
        built, unsaved, factories = load_preprocess(shards)
        built, _ = extract_sharded_base(built)
        leaves = list(nested_values(built))
        by_key = collections.defaultdict(list)
        for block in [*blocks, *(block_of(leaf) for leaf in leaves if isinstance(leaf, ShardedTensor))]:
            by_key[block.key].append(block)
        objects = [leaf.unique_key for leaf in leaves if isinstance(leaf, ShardedObject)]
        if missing := [key for key in (*by_key, *objects) if key not in self._saved]:
            raise ConfigError(f"{str(self._folder)!r} has no {missing[0]}; use the saved model and optimizer.")
        planner = _LoadPlanner(objects)
        for key, some in by_key.items():
            planner.add(key, some, self.tensors[key])
        self._reader.read_data(dcp.LoadPlan(planner.items), planner).wait()
        loaded = dict_list_map_outplace(
            lambda leaf: planner.objects[leaf.unique_key] if isinstance(leaf, ShardedObject) else leaf.data, built
        )
        return apply_factory_merges(merge(merge(common, unsaved), loaded), factories)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Reads each saved block that this rank needs once, and copies its parts to where they belong."""

    def __init__(self, objects: Iterable[str]) -> None:
        super().__init__()
        self.objects = dict.fromkeys(objects)
        self.items = [_read_item(LoadItemType.BYTE_IO, MetadataIndex(key), ()) for key in self.objects]
        self._copies: dict[MetadataIndex, tuple[torch.dtype, list[tuple[Tensor, Any]]]] = {}

    def add(self, key: str, blocks: list[Block], saved: dcp.TensorStorageMetadata) -> None:
        # Blocks are looked up by layer and expert, so the work is linear in the number of those.
        lead, by_place = blocks[0].leading_axes, collections.defaultdict(list)
        for block in blocks:
            by_place[block.offset[:lead]].append(block)
            if block.padded:
                block.data.zero_()
        unread = sum(block.data.numel() for block in blocks)
        for chunk in saved.chunks:
            offset, size = tuple(chunk.offsets), tuple(chunk.sizes)
            places = itertools.product(*(range(offset[axis], offset[axis] + size[axis]) for axis in range(lead)))
            found = (overlap(block, offset, size) for place in places for block in by_place.get(place, ()))
            if copies := list(filter(None, found)):
                index = MetadataIndex(key, offset)
                self._copies[index] = saved.properties.dtype, copies
                self.items.append(_read_item(LoadItemType.TENSOR, index, size))
                unread -= sum(target.numel() for target, _ in copies)
        if unread and not blocks[0].padded:
            raise ConfigError(f"The checkpoint holds only a part of {key}; use the saved model's shape.")

    @override
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        if value.getvalue() != _serialized_none():
            self.objects[read_item.dest_index.fqn] = torch.load(value, weights_only=False)[0]

    @override
    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        return torch.empty(read_item.lengths, dtype=self._copies[read_item.dest_index][0], device="cpu")

    @override
    def commit_tensor(self, read_item: dcp.ReadItem, tensor: Tensor) -> None:
        for target, index in self._copies.pop(read_item.dest_index)[1]:
            target.copy_(tensor[index])


def _read_item(kind: LoadItemType, index: MetadataIndex, size: Sequence[int]) -> dcp.ReadItem:
    origin = torch.Size([0] * len(size))
    return dcp.ReadItem(kind, index, origin, index, origin, torch.Size(size))
