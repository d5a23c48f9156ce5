"""All experts are on this rank: no row moves."""

from torch import Tensor

from moe_plugin.dispatch.admission import KeptRoutes
from moe_plugin.dispatch.protocol import DispatchSetup, Transfer, Work
from moe_plugin_kernels import sort_slots


class LocalDispatcher:
    def __init__(self, setup: DispatchSetup) -> None:
        self.setup = setup

    def start(self, x: Tensor, kept: KeptRoutes) -> Transfer:
        setup = self.setup
        slots = sort_slots(kept.experts, setup.num_experts, setup.reserved_rows(len(x)), backend=setup.backend)
        return InPlace(Work(x, kept.weights, slots))


class InPlace:
    def __init__(self, work: Work) -> None:
        self.work = work

    def wait(self, alias: Tensor | None = None) -> Work:
        """`alias` stands for the tokens in autograd's graph; see `GradientChain`."""
        return self.work if alias is None else Work(alias, self.work.weights, self.work.slots)

    def combine(self, y: Tensor) -> Tensor:
        return y
