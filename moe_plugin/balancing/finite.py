"""Reports router input that is infinite or NaN. The layers count it on the device; see `LayerReport.non_finite`."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from moe_plugin.balancing.report import LayerReport


def describe_non_finite(tokens: Mapping[str, int]) -> str | None:
    """Names the first layer that got non-finite input, if any did. `tokens` maps each layer to its count."""
    broken = [(name, count) for name, count in tokens.items() if count]
    # Megatron's layers may arrive out of order from interleaved pipeline stages.
    if all(re.fullmatch(r"(layers|mtp)\.\d+", name) for name, _ in broken):
        broken.sort(key=lambda layer: (layer[0].startswith("mtp"), int(layer[0].partition(".")[2])))
    if not broken:
        return None
    (name, count), later = broken[0], len(broken) - 1
    others = f", as did {later} later layer{'s' * (later > 1)}" if later else ""
    return f"The router of {name or 'the model'} got infinite or NaN input or weights for {count:,} tokens{others}."


def non_finite_step(step: int, description: str) -> FloatingPointError:
    return FloatingPointError(
        f"Step {step} is not finite. {description} Check what feeds it, or resume from the last checkpoint with a "
        "lower learning rate."
    )


class FiniteWatch:
    """Keeps the first step with non-finite router input on the device, so that noting a step does not synchronise.

    Call `check` where the loop synchronises anyway. It and `clear` ignore their arguments, to serve as module hooks.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self, *_: object) -> None:
        self._layers: list[str] = []
        self._first: Tensor | None = None  # [L+1] int64: each layer's tokens, then the step

    def note(self, step: int, reports: Mapping[str, LayerReport]) -> None:
        if counts := [report.non_finite for report in reports.values()]:
            row = torch.stack([*counts, torch.full_like(counts[0], step)])
            self._first = row if self._first is None else self._first.where(self._first[:-1].any(), row)
            self._layers = list(reports)

    def check(self, *_: object) -> None:
        """Raises if a step was not finite, on all ranks that hold the layers' tokens. This synchronises the GPU."""
        if self._first is not None:
            *counts, step = self._first.tolist()
            if description := describe_non_finite(dict(zip(self._layers, counts, strict=True))):
                raise non_finite_step(step, description)
