"""The activation between two library products. With `weights` [S,J] and `slots`, the rows are sorted and weighted."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..activation import Activation
from ..slots import SlotOrder
from .activation import backward, forward
from .blocks import alternate_columns
from .launch import Launcher, row_block


def activate(pre: Tensor, kind: Activation, weights: Tensor | None = None, slots: SlotOrder | None = None) -> Tensor:
    """[R,2I] gates and ups, or [R,I] → the activations [R,I]. Spare rows are undefined."""
    hidden = pre.new_empty(pre.shape[0], pre.shape[1] // kind.halves)
    _launch(None, pre, None, kind, hidden, weights, slots)
    return hidden


def activate_backward(
    grad: Tensor,
    pre: Tensor,
    kind: Activation,
    hidden: Tensor,
    weights: Tensor | None = None,
    slots: SlotOrder | None = None,
) -> tuple[Tensor, Tensor | None]:
    """From the gradient [R,I] of `activate`'s result, those of `pre` and of `weights`.

    That result is rebuilt in `hidden`, which may be `grad` itself.
    """
    grad_pre = pre.new_empty(*pre.shape)
    partials = _launch(grad, pre, grad_pre, kind, hidden, weights, slots)
    return grad_pre, None if partials is None or slots is None else sum_partials(partials, slots)


def sum_partials(partials: Tensor, slots: SlotOrder) -> Tensor:
    """[R,tiles] → [S,J]: each slot's sum over the column tiles, and zero for an unused slot."""
    out = partials.new_empty(*slots.position.shape)
    if count := out.numel():
        launcher = _summing_launcher(partials.shape[1])
        launcher(launcher.row_grid(count, 1), partials, slots.position, out, count)
    return out


def _launch(
    grad: Tensor | None,
    pre: Tensor,
    grad_pre: Tensor | None,
    kind: Activation,
    hidden: Tensor,
    weights: Tensor | None,
    slots: SlotOrder | None,
) -> Tensor | None:
    count, width = hidden.shape
    order, offsets, experts = (None, None, 0) if slots is None else (slots.order, slots.offsets, slots.experts)
    launcher = _launcher(width, experts, kind)
    grid = launcher.row_grid(count, width)
    partials = None if grad is None or weights is None else weights.new_empty(count, grid[1])
    if count:
        launcher(grid, pre, grad, grad_pre, hidden, weights, order, offsets, partials, count)
    return partials


@functools.cache
def _launcher(width: int, experts: int, kind: Activation) -> Launcher:
    return Launcher(_activate, W=width, E=experts, KIND=kind, **row_block(width))


@functools.cache
def _summing_launcher(tiles: int) -> Launcher:
    return Launcher(_sum_partials, TILES=tiles, **row_block(1))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["weights", "order", "offsets"])
def _activate(
    pre: tl.tensor,
    grad: tl.tensor,  # [R,I], or None in forward
    grad_pre: tl.tensor,
    hidden: tl.tensor,
    weights: tl.tensor,  # [S,J], or None, as are then the next three
    order: tl.tensor,
    offsets: tl.tensor,
    partials: tl.tensor,  # [R,column tiles] fp32: each tile's share of the route weight's gradient
    count: tl.tensor,
    W: tl.constexpr,
    E: tl.constexpr,
    KIND: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    j = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    live, weight = i < count, 1.0
    if weights is not None:
        live = i < tl.load(offsets + E)
        weight = tl.load(weights + tl.load(order + i, live, 0), live, 0.0)
    inside, gates = live & (j < W), i * (KIND.halves * W) + j
    dtype: tl.constexpr = hidden.dtype.element_ty
    if KIND.interleaved:
        lane = tl.program_id(1) * 2 * BC + tl.arange(0, 2 * BC)[None, :]
        pairs, pairs_inside = i * (2 * W) + lane, live & (lane < 2 * W)
        gate, up = alternate_columns(tl.load(pre + pairs, pairs_inside, 0.0).to(tl.float32))
    else:
        gate = tl.load(pre + gates, inside, 0.0).to(tl.float32)
        up = tl.load(pre + gates + W, inside, 0.0).to(tl.float32) if KIND.gated else gate
    if grad is None:
        value = forward(gate, up, KIND)
    else:
        upstream = tl.load(grad + i * W + j, inside, 0.0).to(tl.float32)
        value, grad_gate, grad_up = backward(upstream * weight, gate, up, KIND)
        if KIND.interleaved:
            tl.store(grad_pre + pairs, tl.interleave(grad_gate, grad_up).to(dtype), pairs_inside)
        else:
            tl.store(grad_pre + gates, grad_gate.to(dtype), inside)
            if KIND.gated:
                tl.store(grad_pre + gates + W, grad_up.to(dtype), inside)
        if weights is not None:
            partial = tl.sum(upstream * value, axis=1, keep_dims=True)
            tl.store(partials + i * tl.num_programs(1) + tl.program_id(1), partial, live)
    tl.store(hidden + i * W + j, (value * weight).to(dtype), inside)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["position"])
def _sum_partials(
    partials: tl.tensor,
    position: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    TILES: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    tl.static_assert(BC == 1)
    slot = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    row = tl.load(position + slot, slot < count, -1).to(tl.int64)
    total = tl.zeros((BR,), tl.float32)
    for tile in range(TILES):
        total += tl.load(partials + row * TILES + tile, row >= 0, 0.0)
    tl.store(out + slot, total, slot < count)
