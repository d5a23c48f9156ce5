"""What a step reports of a layer, and the interface through which a monitor watches one."""

from dataclasses import dataclass, fields
from typing import Protocol

from torch import Tensor

from moe_plugin.balancing.calls import Admitted
from moe_plugin.balancing.scopes import Scopes


@dataclass(frozen=True)
class LayerReport:
    """One layer in one step, over all ranks that hold its tokens. Tensors stay on the device.

    Attributes:
        requested, kept: `[N]` int64, each expert's routes before and after capacity.
        losses: the mean of each load-balancing loss, by scope, and of the z-loss under "z", without coefficients.
        coefficients: by the same names.
        non_finite: `[]` int64, the tokens with an infinite or NaN logit. If there are any, the bias has not moved.
        calls: `[]`, how often the layer added its losses in the average microbatch. It is 1 in an ordinary step, 2
            with two forwards a microbatch, and 0 if the layer did not run or no gradient reaches its router.
    """

    requested: Tensor
    kept: Tensor
    losses: dict[str, Tensor]
    coefficients: dict[str, float]
    non_finite: Tensor
    calls: Tensor

    def cpu(self) -> "LayerReport":
        tensors = {f.name: value.cpu() for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}
        losses = {term: loss.cpu() for term, loss in self.losses.items()}
        return LayerReport(losses=losses, coefficients=self.coefficients, **tensors)


class Observer(Protocol):
    """It may keep the tensors that it is given, except while a CUDA graph is captured."""

    def count(self, scopes: Scopes, admitted: Admitted | None) -> None:
        """Called once for each microbatch, in its backward."""

    def end_step(self, report: LayerReport, score_sums: Tensor) -> None:
        """Called after the step has moved the bias. `score_sums [N]` are over all of its tokens."""
