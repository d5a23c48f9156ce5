"""What saving and loading need of Megatron's private names, and of its versions' differences."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from torch import Tensor

from moe_plugin.megatron.compat.versions import option


def common_state_object(common: dict[str, Any]) -> ShardedObject | None:
    """0.21 keeps the unsharded state among the shards. None in versions such as 0.16, which keep it in `common.pt`."""
    if not hasattr(serialization, "_legacy_common_state_exists"):
        return None
    return ShardedObject("common_state", common, (1,), (0,))


def optimizer_slices(optimizer: DistributedOptimizer) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
    """Each parameter of which this rank optimizes a flat slice, the slice's start, and its state by name.

    The public calls of 0.16 to 0.21 either gather all ranks' slices, or give them in a form tied to the layout.
    """
    for parameter in optimizer.model_param_group_index_map:
        start = optimizer._get_model_param_range_map(parameter)["param"].start
        yield parameter, start, optimizer._get_main_param_and_optimizer_states(parameter)


def set_optimizer_slice(optimizer: DistributedOptimizer, parameter: Tensor, state: dict[str, Tensor]) -> None:
    """The precision-aware optimizer hands out unscaled copies of its state, and must be given them back."""
    optimizer._set_main_param_and_optimizer_states(parameter, state)


def stores_remainders(settings: Any) -> bool:
    """Whether the optimizer keeps only the 16 bits of each fp32 weight that the bf16 model lacks, as int16.

    `settings` is an `OptimizerConfig` or the trainer's arguments, which have no switch for it and mean True.
    """
    wanted = option(settings, "use_precision_aware_optimizer") and getattr(settings, "store_param_remainders", True)
    return bool(wanted and option(settings, "bf16") and option(settings, "main_params_dtype") in (None, torch.float32))


def create_optimizer_state(part: MegatronOptimizer) -> None:
    """An optimizer otherwise creates its state in its first step."""
    inner = part.optimizer
    if part.config.use_precision_aware_optimizer and hasattr(inner, "store_param_remainders"):
        # The `init_state_fn` of 0.16 to 0.21 leaves out the second argument, which Transformer Engine requires.
        for parameter in part.get_parameters():
            if not inner.state[parameter]:
                inner.initialize_state(parameter, inner.store_param_remainders and parameter.dtype == torch.bfloat16)
    elif part.init_state_fn is not None:
        part.init_state_fn(inner, part.config)
    elif part.config.sgd_momentum:
        for parameter in part.get_parameters():
            inner.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
