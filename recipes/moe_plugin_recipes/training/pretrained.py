"""Starts a run from the weights that `moe-plugin convert import` wrote, under any layout."""

import logging
import re
from typing import cast

import torch

from moe_plugin import ConfigError
from moe_plugin.groups import gathered_objects, world_group
from moe_plugin.lightning import GPTModule, MegatronStrategy
from moe_plugin_recipes.convert.weights import SELECTION_BIAS, Tensors, has_bias, locate
from moe_plugin_recipes.training.initialize import own_shards

_log = logging.getLogger(__name__)


@torch.no_grad()
def load_pretrained(strategy: MegatronStrategy, weights: Tensors) -> None:
    """Each rank reads its own slices. The vocabulary's padding, and a selection bias that the import lacks, stay."""
    rounded, loaded_bias = set(), False
    for chunk in cast(GPTModule, strategy.lightning_module).chunks:
        for shard in own_shards(chunk):
            name, offset = locate(shard.key, shard.global_offset)
            if re.search(SELECTION_BIAS, name):
                loaded_bias = True
                if name not in weights.shapes:
                    continue
            place = tuple(slice(start, start + size) for start, size in zip(offset, shard.data.shape, strict=True))
            values = weights.read(name)[place]
            shard.data[: len(values)] = values
            if values.dtype != shard.data.dtype and not torch.equal(values.to(shard.data.dtype).to(values), values):
                rounded.add(name)
    if not any(gathered_objects(loaded_bias, world_group())) and has_bias(weights):
        raise ConfigError(
            f"{str(weights.folder)!r} holds a selection bias, without which tokens would go to other experts; set "
            "moe.bias.rate above 0, or moe.bias.frozen=true to keep the bias as it is."
        )
    if rounded := set().union(*gathered_objects(rounded, world_group())):
        (_log.warning if strategy.is_global_zero else _log.debug)(
            f"train.precision rounds {len(rounded)} of the imported weights, such as {min(rounded)}. A rounded router "
            "may choose other experts; train.precision=fp32 keeps every bit."
        )
    if strategy.optimizer is not None:  # Its fp32 copies would otherwise undo this in the first step.
        strategy.optimizer.inner.reload_model_params()
