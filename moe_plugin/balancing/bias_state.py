"""A layer's selection bias and its controller's state, kept exact through casts, loads and skipped steps."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_plugin import registry
from moe_plugin.balancing.bias import BiasController
from moe_plugin.balancing.counters import Counters
from moe_plugin.balancing.quantile import Quantile, note_coarse_bins
from moe_plugin.compat import FixedDtype
from moe_plugin.config import MoEConfig


class SelectionBias(nn.Module):
    """The part of a `Balancer` that checkpoints save: `bias [N]` in fp32, and the buffers of `controller`."""

    bias: Tensor
    controller: BiasController | Callable[..., Tensor]

    def __init__(self, options: MoEConfig) -> None:
        super().__init__()
        self._options = options
        self._unclaimed: dict[str, Tensor] = {}  # A checkpoint's state for a controller that a callback may yet bring.
        self._create_bias()
        self._build_controller()

    @property
    def options(self) -> MoEConfig:
        """The layer's options as they are now."""
        return self._options

    def _create_bias(self) -> None:
        self.register_buffer("bias", _fixed(torch.zeros(self.options.num_experts, dtype=torch.float32)))

    def _build_controller(self) -> None:
        part = registry.bias_controllers[self.options.bias.controller]
        self._modules.pop("controller", None)
        if part is Quantile:
            note_coarse_bins(self.options.score, self.options.num_experts)
        if isinstance(part, type) and issubclass(part, BiasController):
            part = part(self.options.num_experts, self.options.top_k)
            if self._unclaimed:
                part.load_state_dict(self._unclaimed)
        self.controller, self._unclaimed, device = part, {}, self.bias.device
        self._apply(lambda buffer: buffer.to(device))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.bias.zero_()
        self._build_controller()

    def _move_bias(self, totals: Counters, rate: float, skipped: Tensor | bool) -> None:
        """In place, since savers hold the tensor. The device decides whether the step counts, so nothing waits."""
        skipped = skipped.to(self.bias.device, torch.bool).reshape(()) if isinstance(skipped, Tensor) else bool(skipped)
        stays = (totals.non_finite > 0) | (totals.calls == totals.frozen_calls) | ~totals.requested.any() | skipped
        if isinstance(self.controller, BiasController):
            before = [buffer.clone() for buffer in self.controller.buffers()]
            moved = self.controller(self.bias.clone(), totals.requested, rate, totals.statistic)
            for buffer, old in zip(self.controller.buffers(), before, strict=True):
                buffer.copy_(old.where(stays, buffer))
        else:
            moved = self.controller(self.bias.clone(), totals.requested, rate)
        self.bias.copy_(self.bias.where(stays, moved))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow the model to its device, but never to its dtype: bf16 cannot hold steps of 0.001.
        for module in self.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                applied = fn(buffer)
                setattr(module, name, _fixed(applied if applied.dtype == buffer.dtype else buffer.to(applied.device)))
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        inner = f"{prefix}controller."
        stored = [key for key in state if key.startswith(inner)]
        if not isinstance(self.controller, BiasController):
            self._unclaimed = {key.removeprefix(inner): state.pop(key) for key in stored}
        elif not stored:  # The controller is new to this run.
            state.update(self.controller.state_dict(prefix=inner))
        super()._load_from_state_dict(state, prefix, *arguments)
        if "bias" in self._buffers:
            self.bias = _fixed(self.bias.float())  # Loading with `assign=True` takes the checkpoint's tensor.

    def __getstate__(self) -> dict[str, Any]:
        """A controller that is a function is found again by name, since a lambda or a local one cannot be pickled."""
        return {name: value for name, value in super().__getstate__().items() if name != "controller"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "controller" not in self._modules:
            self.controller = registry.bias_controllers[self.options.bias.controller]


def _fixed(buffer: Tensor) -> Tensor:
    return buffer if isinstance(buffer, FixedDtype) else buffer.as_subclass(FixedDtype)
