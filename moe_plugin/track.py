"""One layer's part of a recording or a replay."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moe_plugin.errors import ConfigError


@dataclass
class Track:
    """One layer's selections `[T,K]`, one for each forward."""

    layer: str
    selections: list[Tensor]
    replaying: bool
    # A prepass and a recompute each go through the microbatches again, in the same order, so each has its own place.
    places: Counter[str] = field(default_factory=Counter)

    def write(self, experts: Tensor, in_prepass: bool) -> None:
        if _pass(in_prepass) == "forward":
            self.selections.append(experts)

    def read(self, logits: Tensor, top_k: int, in_prepass: bool) -> Tensor:
        kind = _pass(in_prepass)
        place = self.places[kind]
        if place == len(self.selections):
            raise ConfigError(f"Layer {self.layer!r} has {place} forwards to replay and ran more; record them all.")
        experts = self.selections[place].to(logits.device, torch.int64)
        if experts.shape != (len(logits), top_k):
            raise ConfigError(
                f"Layer {self.layer!r} has routes of shape {tuple(experts.shape)} to replay on {len(logits)} tokens "
                f"with top_k={top_k}; replay them on the same tokens."
            )
        self.places[kind] += 1
        return experts


def _pass(in_prepass: bool) -> str:
    inside_backward = torch._C._current_graph_task_id() != -1
    return "recompute" if inside_backward else "prepass" if in_prepass else "forward"
