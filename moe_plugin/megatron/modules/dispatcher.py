"""Our dispatchers behind Megatron's six-stage dispatcher interface."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor, nn

from moe_plugin.backend import row_backend
from moe_plugin.dispatch.local import InPlace
from moe_plugin.dispatch.protocol import Transfer, Work
from moe_plugin.dispatch.transport import Transport
from moe_plugin.megatron.adoption.support import STOCK_EXPERTS
from moe_plugin.megatron.modules.experts import WorkWithAddend
from moe_plugin.routing.router import RequestedRoutes
from moe_plugin_kernels import SlotOrder, gather_rows, sum_rows


@dataclass
class _InFlight:
    """Megatron's stages pass bare tensors, so the adapter holds the rest from a forward's first stage to its last."""

    transfer: Transfer
    shape: torch.Size
    sorted_for_stock: SlotOrder | None = None
    addend: Tensor | None = None  # [T,H], until a sum has taken it


class DispatcherAdapter(MoETokenDispatcher):
    """The rows leave in the first stage, and arrive in the third."""

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        transport: Transport,
        router: Any,  # ours or stock; it holds the `ticket` of its latest call
        experts: nn.Module,
    ) -> None:
        super().__init__(config=config, pg_collection=pg_collection)
        self._transport, self._router, self._experts = transport, router, experts
        self._in_flight: _InFlight | None = None

    def dispatch_preprocess(self, tokens: Tensor, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """`routing_map` and `probs` are our router's compact experts and weights."""
        x = tokens.reshape(-1, tokens.shape[-1])
        routes = RequestedRoutes(routing_map, probs, self._router.ticket)
        transfer = self._transport.start(x, routes, tokens.shape[:-1], self._experts)
        self._in_flight = _InFlight(transfer, tokens.shape)
        return x, probs

    def add_in_combine(self, shared: Tensor) -> None:
        """The shared expert's output for the forward in flight, if `Transport.fuses_sums`."""
        assert self._in_flight is not None
        self._in_flight.addend = shared.reshape(-1, shared.shape[-1])

    def token_dispatch(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return hidden_states, probs

    def dispatch_postprocess(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, Tensor | Work, Tensor]:
        assert self._in_flight is not None
        work, options = self._in_flight.transfer.wait(), self._transport.options
        if type(self._in_flight.transfer) is InPlace and self._in_flight.addend is not None:
            work = WorkWithAddend(work.x, work.weights, work.slots, addend=self._in_flight.addend)
            self._in_flight.addend = None
        if options.experts not in STOCK_EXPERTS:
            return work.x, work, work.weights
        # Stock experts take sorted rows with none to spare, and their counts on the host.
        counts = work.slots.offsets.diff().cpu().long() if work.counts is None else work.counts
        backend = row_backend(options, work.x)
        slots = self._in_flight.sorted_for_stock = replace(work.slots, order=work.slots.order[: int(counts.sum())])
        weights = gather_rows(
            work.weights.reshape(-1, 1), replace(slots, position=slots.position.view(-1, 1)), backend=backend
        )
        return gather_rows(work.x, slots, backend=backend), counts, weights.flatten()

    def combine_preprocess(self, hidden_states: Tensor) -> Tensor:
        assert self._in_flight is not None
        if (slots := self._in_flight.sorted_for_stock) is None:
            return hidden_states
        return sum_rows(hidden_states, slots, backend=row_backend(self._transport.options, hidden_states))

    def token_combine(self, hidden_states: Tensor) -> Tensor:
        assert self._in_flight is not None
        transfer: Any = self._in_flight.transfer
        if (addend := self._in_flight.addend) is None:
            return transfer.combine(hidden_states)
        if addend.dtype != hidden_states.dtype:  # Other experts than ours may give another.
            return transfer.combine(hidden_states) + addend
        return transfer.combine(hidden_states, addend)

    def combine_postprocess(self, hidden_states: Tensor) -> Tensor:
        assert self._in_flight is not None
        done, self._in_flight = self._in_flight, None
        return hidden_states.view(done.shape)
