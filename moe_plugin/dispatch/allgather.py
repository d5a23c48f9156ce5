"""Every rank receives every token and computes the routes to its own experts: static shapes, no host wait."""

from torch import Tensor

from moe_plugin.dispatch.admission import KeptRoutes, common_tokens
from moe_plugin.dispatch.exchange import ExchangeTransfer, Rows
from moe_plugin.dispatch.protocol import DispatchSetup, Transfer
from moe_plugin.groups import Group, gathered, padded, scattered_sum
from moe_plugin_kernels import SlotOrder, sort_slots


class AllGatherDispatcher:
    def __init__(self, setup: DispatchSetup) -> None:
        self.setup = setup

    def start(self, x: Tensor, kept: KeptRoutes) -> Transfer:
        setup = self.setup
        tokens = common_tokens(kept.tokens, len(x), setup.max_tokens)
        local = gathered(padded(kept.experts.int(), tokens, -1), setup.group) - setup.rank * setup.local_experts
        local = local.masked_fill((local < 0) | (local >= setup.local_experts), -1)
        slots = sort_slots(local, setup.local_experts, setup.reserved_rows(tokens), backend=setup.backend)
        return ExchangeTransfer(_SortedGather(setup.group, x, tokens, slots), x, kept.weights)


class Gather:
    """All-gather and reduce-scatter, with this rank's tokens `x` padded to `tokens`."""

    def __init__(self, group: Group, x: Tensor, tokens: int) -> None:
        # Both counts are kept as a shape: PyTorch 2.13 cannot compile a backward that closes over a dynamic number.
        self.group, self._extent = group, x.new_empty(len(x), tokens, 0)

    @property
    def tokens(self) -> int:
        return self._extent.shape[1]

    def send(self, *tokens: Tensor) -> Rows:
        return tuple(gathered(padded(tensor, self.tokens), self.group) for tensor in tokens)

    def fetch(self, *received: Tensor) -> Rows:
        return tuple(scattered_sum(tensor, self.group)[: self._extent.shape[0]] for tensor in received)


class _SortedGather(Gather):
    def __init__(self, group: Group, x: Tensor, tokens: int, slots: SlotOrder) -> None:
        super().__init__(group, x, tokens)
        self.slots = slots
