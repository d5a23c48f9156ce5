"""A loss's arithmetic on `[N]` counts. It is little work, but in torch it takes up to twenty launches."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, next_power_of_2


def add_loss(
    total: Tensor,
    sums: Tensor,
    tokens: Tensor,
    requested: Tensor,
    earlier: Tensor | None,
    factor: Tensor,
    routes_each: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """As its twin, for a gradient in fp32."""
    out, launcher = torch.empty_like(sums, dtype=dtype), _launcher(requested.shape[0], sums.dim() == 1)
    launcher((1,), total, sums, tokens, requested, earlier, factor, out, routes_each and float(routes_each))
    return out


@functools.cache
def _launcher(experts: int, switch: bool) -> Launcher:
    return Launcher(_add_loss, N=experts, SWITCH=switch, BN=next_power_of_2(experts))


@triton.jit(do_not_specialize_on_alignment=["total", "sums", "tokens", "requested", "earlier", "factor"])
def _add_loss(
    total: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    requested: tl.tensor,
    earlier: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    routes_each: tl.tensor,
    N: tl.constexpr,
    SWITCH: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    j = tl.arange(0, BN)
    counts = tl.load(requested + j, j < N, 0)
    weight = tl.full((), 1.0, tl.float64)
    if routes_each is not None:
        weight = weight * routes_each / tl.maximum(tl.sum(counts), 1).to(tl.float64)
    slope = weight * tl.load(factor)
    if SWITCH:
        if earlier is not None:
            counts += tl.load(earlier + j, j < N, 0)
        load = counts.to(tl.float64) * N / tl.maximum(tl.sum(counts), 1).to(tl.float64)
        loss = tl.sum(load * tl.load(sums + j, j < N, 0.0))
        tl.store(out + j, (load * slope).to(tl.float32), j < N)
    else:
        loss = tl.load(sums)
        tl.store(out, slope.to(tl.float32))
    pair = tl.arange(0, 2)
    added = tl.load(total + pair) + tl.where(pair == 0, loss, tl.load(tokens)) * weight
    tl.debug_barrier()  # Every warp reads these two, so none may write before all have.
    tl.store(total + pair, added)
