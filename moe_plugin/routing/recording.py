"""One layer's part of a recording or a replay of routes."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_plugin.errors import ConfigError


class Recording:
    """Collects the experts `[T,K]` of each forward."""

    def __init__(self) -> None:
        self.selections: list[Tensor] = []

    def add(self, experts: Tensor) -> None:
        # Padding gets the first experts, so that the recording can be replayed under any mask.
        self.selections.append(experts.where(experts >= 0, torch.arange(experts.shape[1], device=experts.device)))


class Replay:
    """Hands out the experts `[T,K]` of each forward in turn."""

    def __init__(self, layer: str, selections: Sequence[Tensor], num_experts: int) -> None:
        self.layer, self.selections, self._last = layer, list(selections), num_experts - 1
        self._next: Counter[bool] = Counter()  # The prepass goes through the same microbatches, so it has its own.
        # Dispatchers size their buffers for routes that a router could have chosen. Other rows may only be padding.
        self._impossible = [rows if (rows := self._impossible_rows(experts)).any() else None for experts in selections]

    def _impossible_rows(self, experts: Tensor) -> Tensor:
        if experts.is_floating_point():
            raise ConfigError(f"routes for layer {self.layer!r} are {experts.dtype}; give the experts as integers.")
        ordered = experts.long().sort().values
        return ((ordered < 0) | (ordered > self._last)).any(-1) | (ordered.diff() == 0).any(-1)

    def take(self, shape: tuple[int, int], padding: Tensor | None, device: torch.device, prepass: bool) -> Tensor:
        place = self._next[prepass]
        if place == len(self.selections):
            raise ConfigError(f"Layer {self.layer!r} has {place} forwards to replay and ran more; record them all.")
        experts, impossible = self.selections[place].to(device, torch.int64), self._impossible[place]
        if experts.shape != shape:
            raise ConfigError(
                f"Layer {self.layer!r} has routes of shape {tuple(experts.shape)} to replay on {shape[0]} tokens "
                f"with top_k={shape[1]}; replay them on the same tokens."
            )
        if impossible is not None:
            if padding is None or (impossible.to(device) & ~padding).any():
                raise ConfigError(
                    f"routes for layer {self.layer!r} must give each token distinct experts between 0 and "
                    f"{self._last}; if the other rows are padding, mark them in padding_mask."
                )
            experts = experts.masked_fill(padding[:, None], 0)
        self._next[prepass] += 1
        return experts
