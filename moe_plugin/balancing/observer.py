"""What a layer tells whoever watches it. A layer with no observer does none of this.

An observer may keep the tensors that it is given, so nothing may change them afterwards.
"""

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from moe_plugin.balancing.losses import Microbatch
    from moe_plugin.balancing.step import LayerReport
    from moe_plugin.routing.router import RequestedRoutes


class Observer(Protocol):
    @property
    def step_mass(self) -> Tensor:
        """`[N]` or `[0]` fp64, to be summed over ranks by the reduction that ends a step."""

    def requested(self, microbatch: "Microbatch", scores: Tensor, weights: Tensor, earlier: Tensor) -> None:
        """In a microbatch's backward, before its losses. `earlier [N]` is as in `Microbatch.share`."""

    def admitted(
        self, routes: "RequestedRoutes", lost: Tensor | None, shape: torch.Size, counts: tuple[Tensor, Tensor] | None
    ) -> None:
        """In any forward, on tokens that were flattened from `shape`.

        `lost [T,K]` is None if nothing can be. `counts` are the requested and kept `[sources,N]`, where known.
        """

    def ended(self, report: "LayerReport", mass: Tensor) -> None:
        """After a step has moved the bias. `mass` is all ranks' `step_mass`."""
