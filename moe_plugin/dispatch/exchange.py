"""The autograd and the overlap that all communicating dispatchers share.

A dispatcher supplies two linear maps, each the other's adjoint: `send` (tokens → received rows) and `fetch` (received
rows → tokens). Dispatch is send with fetch as its backward, and combine is the reverse. Every rank enters each of them,
with or without rows, so none can skip a collective.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from moe_plugin.dispatch.protocol import Work

Rows = tuple[Tensor, ...]  # rows, then their route weights (or the gradients of those) if they travel too


class Exchange(Protocol):
    """One forward's plan. Backward keeps it, so it holds indices and no rows.

    The first send is made in two parts, `depart` and `arrive`, and the shared expert is queued between them.
    """

    def depart(self, x: Tensor, weights: Tensor) -> Rows:
        """Queues the transfer of the rows last, and nothing that waits for it.

        Under CUDA_DEVICE_MAX_CONNECTIONS=1 all streams share one queue. A kernel that waits for the transfer would
        then hold back the shared expert behind it.
        """

    @property
    def arrive(self) -> Callable[..., Work]:
        """Takes what `depart` returned, and does the rest."""

    def send(self, *tokens: Tensor) -> Rows:
        """`[T,H]` and `[T,K]` → `[S,H]` and `[S,K]`."""

    def fetch(self, *received: Tensor) -> Rows:
        """`[S,H]` and `[S,K]` → `[T,H]` and `[T,K]`."""

    def fetch_onto(self, received: Tensor, addend: Tensor) -> Rows:
        """`fetch(received)` plus `addend [T,H]`, in the pass that sums a token's rows if that is ours."""


class SideStream:
    """A second CUDA stream, whose work starts after all that the caller's stream had queued when this was made.

    No record_stream is needed. Inputs live until `join`, and memory from the side stream is reused only by later work
    there, which first waits for the caller's stream. That wait covers only what was queued when this was made, so do
    not `run` anything once the caller's stream has used and freed a result since then.
    """

    def __init__(self, device: torch.device) -> None:
        self.active = device.type == "cuda" and not torch.compiler.is_compiling()  # A compiler orders work itself.
        if self.active:
            self._stream, self._begun = _side_stream(device), torch.cuda.current_stream(device).record_event()

    def wait_on_host(self) -> None:
        """Until the device has reached the point at which this was made."""
        if self.active:
            self._begun.synchronize()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.active:
            return function(*arguments)
        self._stream.wait_event(self._begun)
        with torch.cuda.stream(self._stream):
            return function(*arguments)

    def join(self) -> None:
        if self.active:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


class ExchangeTransfer:
    """Sends on a second CUDA stream, so that the rows travel while the caller's stream runs the shared expert.

    With `after_host_wait`, the send needs sizes from the device. It is then held back until `wait`, so that the host
    waits while the device runs the shared expert. If all streams share one queue, a send that is queued after the
    shared expert cannot overtake it, so the host waits first, as in Megatron.
    """

    def __init__(self, exchange: Exchange, x: Tensor, weights: Tensor, after_host_wait: bool = False) -> None:
        self._exchange, self.after_host_wait = exchange, after_host_wait
        self._tokens: Rows = (x, weights)
        self._side = SideStream(x.device)
        held_back = after_host_wait and self._side.active and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") != "1"
        self._travelling: Rows | None = None
        if not held_back:
            self.depart()

    def depart(self) -> Rows:
        """Queues the send, unless that has been done."""
        if self._travelling is None:
            if self.after_host_wait:
                self._side.wait_on_host()
            self._travelling = self._side.run(self._exchange.depart, *(tensor.detach() for tensor in self._tokens))
        return self._travelling

    def wait(self, alias: Tensor | None = None) -> Work:
        """`alias` stands for the tokens in autograd's graph; see `GradientChain`."""
        travelling = self.depart()
        self._side.join()
        exchange, tokens = self._exchange, self._tokens if alias is None else (alias, self._tokens[1])
        self._travelling, self._tokens = (), ()
        work = exchange.arrive(*travelling)
        x, weights = _LinearMap.apply(lambda *_: (work.x, work.weights), exchange.send, exchange.fetch, *tokens)
        return Work(x, weights, work.slots, work.counts)

    def combine(self, y: Tensor, addend: Tensor | None = None) -> Tensor:
        exchange = self._exchange
        if addend is None:
            return linear_map(exchange.fetch, exchange.send, y)[0]
        return linear_map(exchange.fetch_onto, lambda grad: (*exchange.send(grad), grad), y, addend)[0]


def linear_map(forward: Callable[..., Rows], adjoint: Callable[..., Rows], *tensors: Tensor) -> Rows:
    """`forward(*tensors)`, with `adjoint` as its backward. It can be differentiated any number of times."""
    return _LinearMap.apply(forward, forward, adjoint, *tensors)


class _LinearMap(torch.autograd.Function):
    """`result` gives what `forward` would, and may have been computed already."""

    @staticmethod
    def forward(
        ctx: Any,
        result: Callable[..., Rows],
        forward: Callable[..., Rows],
        adjoint: Callable[..., Rows],
        *tensors: Tensor,
    ) -> Rows:
        ctx.forward_map, ctx.adjoint = forward, adjoint
        # Autograd would forbid changing a result in place if it were a view made in here.
        return tuple(tensor.detach() for tensor in result(*tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # create_graph=True
            return None, None, None, *linear_map(ctx.adjoint, ctx.forward_map, *gradients)
        return None, None, None, *ctx.adjoint(*gradients)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
