"""One layer's part of a recording or a replay."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from moe_plugin.errors import ConfigError


@dataclass
class Track:
    """One layer's selections `[T,K]`, one for each forward."""

    layer: str
    selections: list[Tensor]
    replaying: bool
    # A prepass and a recompute each go through the microbatches again, so each has its own place.
    places: Counter[str] = field(default_factory=Counter)
    marks: list[Tensor] = field(default_factory=list)  # [N] for each replayed forward: its logits, summed over tokens

    def write(self, experts: Tensor, in_prepass: bool) -> None:
        if _pass(in_prepass) == "forward":
            self.selections.append(experts)

    @_disable_current_modes()  # Selective checkpointing expects a forward and its recompute to run the same operations.
    def read(self, logits: Tensor, top_k: int, in_prepass: bool) -> Tensor:
        kind = _pass(in_prepass)
        place = self.places[kind]
        if kind == "recompute" and self.marks:
            # Backwards come in any order, so the logits tell which forward this is. Equal ones go by turn.
            distances = _distances(self.marks, logits)
            place = (place + int(distances.roll(-place).argmin())) % len(distances)
        if place == len(self.selections):
            raise ConfigError(f"Layer {self.layer!r} has {place} forwards to replay and ran more; record them all.")
        # A copy, since autograd cannot save what was recorded in inference mode.
        experts = self.selections[place].to(logits.device, torch.int64, copy=True)
        if experts.shape != (len(logits), top_k):
            raise ConfigError(
                f"Layer {self.layer!r} has routes of shape {tuple(experts.shape)} to replay on {len(logits)} tokens "
                f"with top_k={top_k}; replay them on the same tokens."
            )
        if kind == "forward":
            self.marks.append(logits.detach().sum(0))
        self.places[kind] += 1
        return experts


@_disable_current_modes()
def refuse_late_recompute(marks: list[Tensor], logits: Tensor) -> None:
    """A forward with one of a finished replay's `marks` would select afresh. The next new forward ends the watch."""
    if _pass(in_prepass=False) != "recompute":
        marks.clear()
    elif _distances(marks, logits).min() == 0:
        raise ConfigError("A forward is being recomputed after its replay_routes ended; run backward inside the block.")


def _distances(marks: list[Tensor], logits: Tensor) -> Tensor:
    return (torch.stack(marks) - logits.detach().sum(0)).abs().sum(1).nan_to_num(torch.inf)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _pass(in_prepass: bool) -> str:
    return "recompute" if in_backward() else "prepass" if in_prepass else "forward"
