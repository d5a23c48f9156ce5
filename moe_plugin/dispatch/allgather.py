"""Every rank receives every token and computes the routes to its own experts: static shapes, no host wait."""

from torch import Tensor

from moe_plugin.dispatch.admission import KeptRoutes, common_tokens
from moe_plugin.dispatch.destinations import local_slots
from moe_plugin.dispatch.exchange import ExchangeTransfer, Rows
from moe_plugin.dispatch.protocol import DispatchSetup, Transfer, Work
from moe_plugin.groups import Group, gathered, padded, scattered_sum


class AllGatherDispatcher:
    def __init__(self, setup: DispatchSetup) -> None:
        self.setup = setup

    def start(self, x: Tensor, kept: KeptRoutes) -> Transfer:
        return ExchangeTransfer(_AllGather(self.setup, x, kept), x, kept.weights)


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


class _AllGather(Gather):
    def __init__(self, setup: DispatchSetup, x: Tensor, kept: KeptRoutes) -> None:
        tokens = common_tokens(kept.tokens, len(x), setup.max_tokens)
        super().__init__(setup.group, x, tokens)
        experts = gathered(padded(kept.experts.int(), tokens, -1), setup.group)
        self.slots = local_slots(experts, setup, setup.reserved_rows(tokens))

    def depart(self, x: Tensor, weights: Tensor) -> Rows:
        return self.send(weights, x)

    def arrive(self, weights: Tensor, x: Tensor) -> Work:
        return Work(x, weights, self.slots)

    def fetch_onto(self, received: Tensor, addend: Tensor) -> Rows:
        return (self.fetch(received)[0].add_(addend),)
