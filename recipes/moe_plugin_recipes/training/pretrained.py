"""Starts a run from the weights that `moe-plugin convert import` wrote, under any layout."""

from typing import cast

import torch

from moe_plugin.lightning import GPTModule, MegatronStrategy
from moe_plugin_recipes.convert.weights import Tensors, locate
from moe_plugin_recipes.training.initialize import own_shards


@torch.no_grad()
def load_pretrained(strategy: MegatronStrategy, weights: Tensors) -> None:
    """Each rank reads its own slices. The selection bias and the vocabulary's padding stay as they are."""
    for chunk in cast(GPTModule, strategy.lightning_module).chunks:
        for shard in own_shards(chunk):
            if shard.key.endswith(".router.expert_bias"):
                continue
            name, offset = locate(shard.key, shard.global_offset)
            place = tuple(slice(start, start + size) for start, size in zip(offset, shard.data.shape, strict=True))
            values = weights.read(name)[place]
            shard.data[: len(values)] = values
    assert strategy.optimizer is not None
    strategy.optimizer.inner.reload_model_params()  # Its fp32 copies would otherwise undo this in the first step.
