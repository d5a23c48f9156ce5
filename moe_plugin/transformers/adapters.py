"""PEFT's LoRA on experts that are spread over ranks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group, group_rank
from moe_plugin.transformers import compat
from moe_plugin.transformers.recognition import Block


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
