"""The autograd and the overlap that all communicating dispatchers share.

A dispatcher supplies two linear maps, each the other's adjoint: `send` (tokens → received rows) and `fetch` (received
rows → tokens). Dispatch is send with fetch as its backward, and combine is the reverse. Every rank enters each of them,
with or without rows, so none can skip a collective.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from moe_plugin.dispatch.protocol import Work
from moe_plugin_kernels import SlotOrder

Rows = tuple[Tensor, ...]  # rows, then their route weights (or the gradients of those) if they travel too


class Exchange(Protocol):
    """One forward's plan. Backward keeps it, so it holds indices and no rows."""

    def send(self, *tokens: Tensor) -> Rows:
        """`[T,H]` and `[T,K]` → `[S,H]` and `[S,J]`."""

    def fetch(self, *received: Tensor) -> Rows:
        """`[S,H]` and `[S,J]` → `[T,H]` and `[T,K]`."""


class SortingExchange(Exchange, Protocol):
    @property
    def slots(self) -> SlotOrder:
        """Known after the first send."""


class ExchangeTransfer:
    """Sends on a second CUDA stream, so that the rows travel while the caller's stream runs the shared expert.

    With `after_host_wait`, the send is held back until `wait` and until the device has caught up with this call: the
    host then waits while the device runs the shared expert, and the rows still travel beside it.
    """

    def __init__(self, exchange: SortingExchange, x: Tensor, weights: Tensor, after_host_wait: bool = False) -> None:
        self._exchange = exchange
        self._tokens: Rows = (x, weights)
        self._received: Rows | None = None
        overlap = x.is_cuda and not torch.compiler.is_compiling()  # A compiler orders the work itself.
        self._started = torch.cuda.current_stream(x.device).record_event() if overlap else None
        if not (after_host_wait and overlap):
            self._received = self._send()

    def wait(self) -> Work:
        device = self._tokens[0].device
        if self._received is None:
            assert self._started is not None
            self._started.synchronize()
            self._received = self._send()
        if self._started is not None:
            torch.cuda.current_stream(device).wait_stream(_side_stream(device))
        received, tokens = self._received, self._tokens
        self._received, self._tokens = (), ()
        x, weights = linear_map(lambda *_: received, self._exchange.fetch, *tokens)
        return Work(x, weights, self._exchange.slots)

    def combine(self, y: Tensor) -> Tensor:
        return linear_map(self._exchange.fetch, self._exchange.send, y)[0]

    def _send(self) -> Rows:
        tokens = [tensor.detach() for tensor in self._tokens]
        if self._started is None:
            return self._exchange.send(*tokens)
        # No record_stream is needed. The inputs live until `wait` joins the streams, and memory from the side stream is
        # reused only by a later send, which first waits for all that the caller's stream had queued.
        stream = _side_stream(tokens[0].device)
        stream.wait_event(self._started)
        with torch.cuda.stream(stream):
            return self._exchange.send(*tokens)


def linear_map(forward: Callable[..., Rows], adjoint: Callable[..., Rows], *tensors: Tensor) -> Rows:
    """`forward(*tensors)`, with `adjoint` as its backward."""
    return _LinearMap.apply(forward, adjoint, *tensors)


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Rows], adjoint: Callable[..., Rows], *tensors: Tensor) -> Rows:
        ctx.adjoint = adjoint
        # Autograd would forbid changing a result in place if it were a view made in here.
        return tuple(result.detach() for result in forward(*tensors))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.adjoint(*gradients)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
