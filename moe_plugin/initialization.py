"""Random weights that are the same whether a parameter is whole or sharded as a DTensor."""

import torch
from torch import Tensor

from moe_plugin.compat import local_shard

INIT_STD = 0.02


@torch.no_grad()
def fill_normal(weight: Tensor) -> None:
    """Each rank draws the whole weight and keeps its shard, so that ranks which share a seed get different values."""
    local, place = local_shard(weight)
    local.copy_(local.new_empty(weight.shape).normal_(std=INIT_STD)[place])


@torch.no_grad()
def fill_experts(weights: list[Tensor], first_expert: int) -> None:
    """Each expert of the stacks `[E,...]` is drawn from a seed of its own, so it does not depend on the layout."""
    seed = int(torch.randint(2**62, (), device="cpu")) + first_expert
    shards = [local_shard(weight) for weight in weights]
    device = shards[0][0].device
    for expert in range(0 if device.type == "meta" else len(weights[0])):
        if not any(place[0].start <= expert < place[0].stop for _, place in shards):
            continue
        generator = torch.Generator(device).manual_seed(seed + expert)
        for weight, (local, (held, *within)) in zip(weights, shards, strict=True):
            whole = local.new_empty(weight.shape[1:]).normal_(std=INIT_STD, generator=generator)
            if held.start <= expert < held.stop:
                local[expert - held.start] = whole[tuple(within)]
