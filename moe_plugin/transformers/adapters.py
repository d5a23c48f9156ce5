"""PEFT's LoRA in a sharded model: on experts that are spread over ranks, and from the meta device."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_plugin.compat import local_shard
from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group, group_rank
from moe_plugin.transformers import compat
from moe_plugin.transformers.recognition import Block

_FACTOR = re.compile(r"\.lora_([AB])\.\w+\.weight$")
_COPY = re.compile(r"\.modules_to_save\.\w+\.")


class SpreadAdapters:
    """Adds each rank's part of the low-rank update to its own experts, where PEFT would add the whole to all.

    The factors are sharded like any dense parameter. A rank's gradient is zero outside its own experts, and within them
    it is a sum over its group's tokens. So FSDP's mean over all ranks is right as it is.
    """

    def __init__(self, block: Block, group: Group) -> None:
        self._experts, self._rank = block.experts, group_rank(group)
        self._factors: dict[str, list[tuple[Tensor, Tensor, float]]] = {}
        wrapper: Any = block.module.experts
        while wrapper is not block.experts:
            if not hasattr(wrapper, "get_delta_factors") or wrapper.get_param().dim() != 3:
                raise ConfigError(
                    f"{block.path}.experts has an adapter that needs all experts on each rank. Only LoRA on their "
                    "matrices can be spread, with PEFT 0.22 or later; use that, or set expert_parallel=1."
                )
            compat.replace_lora_activation(wrapper, functools.partial(self._activate, wrapper))
            wrapper = wrapper.base_layer

    @contextlib.contextmanager
    def _activate(self, wrapper: Any, adapters: list[str]) -> Iterator[None]:
        name = wrapper.parameter_name
        self._factors[name] = [wrapper.get_delta_factors(adapter) for adapter in adapters if adapter in wrapper.lora_A]
        try:
            yield
        finally:
            del self._factors[name]

    def apply(self) -> None:
        """Call this within the experts' forward, for whose duration `shard` shows them their own plain tensors."""
        shown = vars(self._experts)
        for name, factors in self._factors.items():
            own = slice(self._rank * len(shown[name]), (self._rank + 1) * len(shown[name]))
            with torch.autocast(shown[name].device.type, enabled=False):  # As PEFT does.
                for left, right, scale in factors:
                    shown[name] = torch.baddbmm(shown[name], left[own], right[own], alpha=scale)


def is_peft_model(model: nn.Module) -> bool:
    return hasattr(model, "get_base_model")


def base_of(model: Any) -> Any:
    """The transformers model within a PEFT model whose adapters `start_adapters` can make."""
    for name, config in model.peft_config.items():
        if config.peft_type != "LORA" or config.init_lora_weights is not True:
            raise ConfigError(
                f"The adapter {name} is not LoRA with PEFT's default initialisation, so it cannot start on the meta "
                "device; load the model with from_pretrained, and add the adapter before you shard."
            )
    return model.get_base_model()


def without_adapters(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The base model's own tensors, under the keys that they had before PEFT wrapped their modules."""
    own = {key: tensor for key, tensor in state.items() if not (_FACTOR.search(key) or _COPY.search(key))}
    return {re.sub(r"\.(base_layer|original_module)(?=\.)", "", key): tensor for key, tensor in own.items()}


def start_adapters(state: dict[str, Tensor]) -> None:
    """As PEFT does: A is drawn like a linear layer's weight, B is zero, and a trained copy equals its original."""
    for key, tensor in state.items():
        local, place = local_shard(tensor)
        if _COPY.search(key):
            local.copy_(local_shard(state[_COPY.sub(".original_module.", key)])[0])
        elif (factor := _FACTOR.search(key)) and factor[1] == "B":
            local.zero_()
        elif factor:
            bound = tensor.shape[1:].numel() ** -0.5
            whole = local.new_empty(tensor.shape).uniform_(-bound, bound)
            dist.broadcast(whole, 0)
            local.copy_(whole[place])


def is_base_experts(key: str) -> bool:
    return ".experts." in key and not ("lora_" in key or "modules_to_save" in key or "original_module" in key)
