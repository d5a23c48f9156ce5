"""A Megatron optimizer's tensors as blocks of tensors shaped like the model's, so that they load under any layout.

The keys and shapes are those of Megatron's `fully_reshardable` format. Megatron gathers the whole state on every rank
to write that; here each rank describes the slices that it already holds, and nothing is copied or sent.

Only tensors are stored. The rest of an optimizer's state dict is shaped by the layout: there is no separate expert
optimizer on one expert rank, for one. So hyperparameters stay those of the live optimizer, and the caller keeps the
number of updates.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer, MegatronOptimizer
from torch import Tensor

from moe_plugin.errors import ConfigError
from moe_plugin.megatron.checkpoint.blocks import Block, boxes_of_range
from moe_plugin.megatron.compat.checkpoints import create_optimizer_state, optimizer_slices, set_optimizer_slice

METADATA = {"distrib_optim_sharding_type": "fully_reshardable", "chained_optim_avoid_prefix": True}


def parts_of(optimizer: MegatronOptimizer) -> list[MegatronOptimizer]:
    """The dense and the expert optimizer, if this rank's pipeline stage has parameters for them."""
    parts = optimizer.chained_optimizers if isinstance(optimizer, ChainedOptimizer) else [optimizer]
    live = [part for part in parts if part.optimizer is not None]
    return [p for p in live if (p.buffers if isinstance(p, DistributedOptimizer) else p.get_parameters())]


class OptimizerBlocks:
    """`blocks` are views of this rank's state. Save them, or load into them and then call `restore`."""

    def __init__(self, optimizer: MegatronOptimizer, model: dict[str, Any], updates: int) -> None:
        kinds = ShardedTensor | ShardedTensorFactory
        entries = {id(entry.data): entry for entry in nested_values(model) if isinstance(entry, kinds)}
        self.blocks: list[Block] = []
        self._copies = []
        for part in parts_of(optimizer):
            create_optimizer_state(part)
            _set_updates(part.optimizer, updates)
            sliced = isinstance(part, DistributedOptimizer)
            for parameter, start, state in optimizer_slices(part) if sliced else _whole_states(part):
                if (entry := entries.get(id(parameter))) is None:
                    raise ConfigError(
                        f"A trained parameter of shape {tuple(parameter.shape)} is not in the model's "
                        "sharded_state_dict; hand it over there itself, with keep_vars=True."
                    )
                state = {name: tensor for name, tensor in state.items() if name != "step"}
                # A replica id is (pipeline, tensor, data). Data-parallel ranks hold different slices, so all write.
                replica = (
                    (*entry.replica_id[:2], part.distributed_optimizer_instance_id) if sliced else entry.replica_id
                )
                self.blocks += _blocks(entry, start, state, is_main_replica(replica))
                if sliced and part.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8:
                    self._copies.append((part, parameter, state))

    @torch.no_grad()
    def restore(self) -> None:
        for part, parameter, state in self._copies:
            set_optimizer_slice(part, parameter, state)


def _whole_states(part: MegatronOptimizer) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
    """As `optimizer_slices`, for a plain optimizer. In half precision it steps an fp32 copy of each parameter."""
    halves = {id(p.main_param): p for group in getattr(part, "float16_groups", ()) for p in group}
    for stepped in part.get_parameters():
        state = part.optimizer.state[stepped] | ({"fp32_param": stepped} if id(stepped) in halves else {})
        yield halves.get(id(stepped), stepped), 0, state


def _blocks(entry: Any, start: int, state: dict[str, Tensor], writes: bool) -> Iterator[Block]:
    """Places each tensor of `state`, a flat slice from `start` of the parameter that `entry` describes."""
    flat = {name: tensor.detach().view(-1) for name, tensor in state.items()}
    end = start + max(map(len, flat.values()), default=0)
    for first, shard in _shards_of(entry):
        shape, lead = tuple(shard.local_shape), shard.prepend_axis_num
        position = max(start, first)
        for within, size in boxes_of_range(shape, position - first, min(end - first, math.prod(shape))):
            offset = (*shard.global_offset[:lead], *map(operator.add, shard.global_offset[lead:], within))
            low, position = position - start, position + math.prod(size)
            for name, tensor in flat.items():
                key, data = f"optimizer.state.{name}.{shard.key}", tensor[low : position - start].view(size)
                yield Block(key, tuple(shard.global_shape), offset, data, writes, shard.allow_shape_mismatch)


def _shards_of(entry: Any) -> list[tuple[int, ShardedTensor]]:
    """The shards that a parameter is saved as, such as its gate and up rows, each with its flat start in it."""
    if isinstance(entry, ShardedTensor):
        return [(0, entry)]
    # The stand-in starts at offset 1 of its storage, so that a copy of it, which starts at 0, is not taken for a view.
    stand_in = torch.empty(entry.data.numel() + 1, device="meta")[1:].view(entry.data.shape)
    shards = list(nested_values([dataclasses.replace(entry, data=stand_in).build()]))
    if not all(shard.data.is_contiguous() and shard.data.storage_offset() for shard in shards):
        raise ConfigError(f"{entry.key} is not saved as runs of its rows, so its optimizer state cannot be saved.")
    return [(shard.data.storage_offset() - 1, shard) for shard in shards]


def _set_updates(optimizer: torch.optim.Optimizer, updates: int) -> None:
    """Adam's bias correction needs this. PyTorch counts in a tensor for each parameter, fused Adams in each group."""
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        for moments in optimizer.state.values():
            moments["step"] = torch.tensor(float(updates))
    elif not isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            group["step"] = updates
