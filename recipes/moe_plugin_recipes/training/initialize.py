"""Initial weights that depend on the seed alone, whatever the layout."""

import math
import random

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.models.gpt import GPTModel

_INTO_RESIDUAL = ("linear_proj.weight", "linear_fc2.weight", "fc2_latent_proj.weight")


def own_shards(model: GPTModel) -> list[ShardedTensor]:
    """This rank's slices of a checkpoint's tensors. They are views, so writing to one writes to the parameter."""
    shards = model.sharded_state_dict(metadata={"dp_cp_group": parallel_state.get_data_parallel_group(True)})
    apply_factories(shards)
    return [shard for shard in nested_values(shards) if isinstance(shard, ShardedTensor)]


@torch.no_grad()
def initialize(model: GPTModel, seed: int, std: float) -> None:
    """Draw each matrix whole, seeded by its place in a checkpoint, and keep this rank's slice of it.

    That place (key, layer and expert) is the one name for a matrix that no layout changes.
    """
    for shard in own_shards(model):
        if ".experts.registered." in shard.key:  # A third party's module has initialised itself.
            continue
        if shard.data.dim() == 1:
            shard.data.fill_(0 if shard.key.endswith("bias") else 1)
            continue
        *outer, row, column = shard.global_offset
        generator = torch.Generator().manual_seed(random.Random(f"{seed} {shard.key} {outer}").getrandbits(32))
        scale = std / math.sqrt(2 * model.config.num_layers) if shard.key.endswith(_INTO_RESIDUAL) else std
        whole = torch.empty(shard.global_shape[-2:], device="cpu").normal_(std=scale, generator=generator)
        rows, columns = shard.data.shape
        shard.data.copy_(whole[row : row + rows, column : column + columns])
