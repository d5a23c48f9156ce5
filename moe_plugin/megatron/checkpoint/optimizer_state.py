"""A Megatron optimizer's tensors in model space, so that they load under any layout.

Only tensors go through Megatron's checkpoint, under its own keys. The rest of its state dict is shaped by the layout:
there is no separate expert optimizer on one expert rank, for one. So hyperparameters stay those of the live optimizer,
and the caller keeps the number of updates.
"""

import itertools
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedBase
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer, MegatronOptimizer
from torch import Tensor

METADATA = {"distrib_optim_sharding_type": "fully_reshardable", "chained_optim_avoid_prefix": True}


def parts_of(optimizer: MegatronOptimizer) -> list[MegatronOptimizer]:
    """The dense and the expert optimizer, if this rank's pipeline stage has parameters for them."""
    parts = optimizer.chained_optimizers if isinstance(optimizer, ChainedOptimizer) else [optimizer]
    live = [part for part in parts if part.optimizer is not None]
    return [p for p in live if (p.buffers if isinstance(p, DistributedOptimizer) else p.get_parameters())]


class OptimizerShards:
    """`shards` is a sharded state dict to save, or to load into and then hand to `restore`."""

    def __init__(self, optimizer: MegatronOptimizer, model: dict[str, Any], updates: int, loading: bool) -> None:
        self._updates = updates
        self._states = [(part, _sharded_state(part, model, updates, loading)) for part in parts_of(optimizer)]
        leaves = [leaf for _, state in self._states for leaf in nested_values(state) if isinstance(leaf, ShardedBase)]
        self._tensors = [leaf.data for leaf in leaves]
        self.shards = {str(index): leaf for index, leaf in enumerate(leaves)}
        self._places = {id(leaf): index for index, leaf in enumerate(leaves)}

    @torch.no_grad()
    def restore(self, loaded: dict[str, Tensor]) -> None:
        for index, tensor in enumerate(self._tensors):
            tensor.copy_(loaded[str(index)])
        for part, state in self._states:
            if isinstance(part, DistributedOptimizer):
                # Its shards are whole parameters, of which it keeps a slice. 0.16 fails on a step count among them.
                for moments in part.optimizer.state.values():
                    moments.pop("step", None)
                whole = dict_list_map_outplace(lambda leaf: self._tensors[self._places[id(leaf)]], state)
                part.load_parameter_state_from_fully_reshardable(whole)
            _set_updates(part.optimizer, self._updates)


def _sharded_state(part: MegatronOptimizer, model: dict[str, Any], updates: int, loading: bool) -> dict[Any, Any]:
    # An optimizer creates its state in its first step.
    if part.init_state_fn is not None:
        part.init_state_fn(part.optimizer, part.config)
    elif part.config.sgd_momentum:
        for parameter in part.get_parameters():
            part.optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
    _set_updates(part.optimizer, updates)
    if not isinstance(part, DistributedOptimizer):
        return part.sharded_state_dict(model)
    state = part.sharded_param_state_fully_reshardable(model, loading, METADATA)
    _skip_bucket_padding(part, state)
    return state


def _set_updates(optimizer: torch.optim.Optimizer, updates: int) -> None:
    """Adam's bias correction needs this. PyTorch counts in a tensor for each parameter, fused Adams in each group."""
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        for moments in optimizer.state.values():
            moments["step"] = torch.tensor(float(updates))
    elif not isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            group["step"] = updates


def _skip_bucket_padding(part: DistributedOptimizer, state: dict[int, dict[str, Any]]) -> None:
    """Point each parameter's shards at its own stretch of the gathered state.

    The gather leaves out each bucket's padding, but 0.16 cuts it at offsets that include the padding, which scrambles
    every bucket after the first. In versions that cut correctly, this changes nothing.
    """
    shards = iter(state.values())
    for buffer in part.buffers:
        padding = [0, *itertools.accumulate(b.grad_data.numel() - b.numel_unpadded for b in buffer.buckets)]
        gathered: dict[str, Tensor] = {}
        for (start, end, bucket), by_kind in zip(buffer.param_index_map.values(), shards, strict=False):
            for kind, shard in by_kind.items():
                # The first parameter lies at the start of the first bucket, so it is a true view of the whole.
                whole = gathered.setdefault(kind, shard.data)
                offset = whole.storage_offset() + start - padding[bucket]
                shard.data = whole.as_strided((end - start,), (1,), offset).view(shard.data.shape)
