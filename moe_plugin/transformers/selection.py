"""Reads or replaces a router's selection while the router's own code computes the weights."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moe_plugin.compat import without_dispatch_modes


class Selection(TorchFunctionMode):
    """Inside this context, the `topk` that takes `top_k` of `num_experts` columns returns `forced [T,K]`, if given.

    Autograd sees the same operations with or without `forced`, as a checkpoint requires of a recompute.

    Args:
        free: `[T]` bool, the tokens that keep their own selection.
    """

    def __init__(self, num_experts: int, top_k: int, forced: Tensor | None = None, free: Tensor | None = None) -> None:
        super().__init__()
        self._num_experts, self._top_k, self._forced, self._free = num_experts, top_k, forced, free
        self._masked: tuple[Tensor, Tensor] | None = None  # the last `masked_fill`'s result, and its input
        self.values: Tensor | None = None  # [T,N]: what the router selected by, before any limit on groups

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk) and args[0].shape[1:] == (self._num_experts,):
            values = args[0]
            experts = func(values.detach(), *args[1:], **kwargs).indices
            if experts.shape[1:] == (self._top_k,):
                # A forced expert may lie outside the groups that this forward has chosen.
                self.values = self._masked[1] if self._masked and self._masked[0] is values else values
                experts = self._replace(experts)
                return torch.return_types.topk((self.values.gather(1, experts), experts))
        result = func(*args, **kwargs)
        if func is Tensor.masked_fill:
            self._masked = result, args[0]
        return result

    def _replace(self, experts: Tensor) -> Tensor:
        if self._forced is None or self._free is None:
            return experts if self._forced is None else self._forced
        with without_dispatch_modes():
            return experts.where(self._free[:, None], self._forced)
