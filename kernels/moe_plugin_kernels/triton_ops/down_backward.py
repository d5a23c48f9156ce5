"""The down projection's backward, with the backward of the route weights and of SwiGLU in its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder
from .blocks import load_rows, load_weights, rows_argument, split_columns, store_rows, weights_argument
from .launch import choose_tiling, on_device_of, persistent_grid, row_blocks
from .schedule import read_tile, schedule_tiles


def down_backward(
    grad_rows: Tensor, pre: Tensor, weights: Tensor, w2: Tensor, slots: SlotOrder
) -> tuple[Tensor, Tensor, Tensor]:
    """Carry the sorted upstream gradient [R,H] back through the down projection, the weights and SwiGLU.

    Returns the gradient of `pre` [R,2I], the weighted activations [R,I] rebuilt from it, and the gradient of
    `weights` [S,J]. Spare rows are undefined.
    """
    rows, width = pre.shape[0], w2.shape[2]
    grad_pre, hidden = torch.empty_like(pre), pre.new_empty(rows, width)
    if rows == 0 or weights.numel() == 0:
        return grad_pre, hidden, torch.zeros_like(weights)

    tiling = choose_tiling("down_backward", grad_rows, w2, pre)
    schedule, bound = schedule_tiles(slots, tiling.m)
    column_tiles = triton.cdiv(width, tiling.n)
    partials, grad_weights = weights.new_empty(rows, column_tiles), torch.empty_like(weights)
    outputs = (*grad_pre.chunk(2, dim=1), hidden)
    with on_device_of(pre):
        _down_backward[persistent_grid(bound * column_tiles, tiling, pre.device)](
            rows_argument(grad_rows, tiling, tiling.m, tiling.k),
            weights_argument(w2, tiling, transpose=False),
            weights,
            slots.order,
            schedule,
            pre,
            *(rows_argument(out, tiling, tiling.m, tiling.n // tiling.parts) for out in outputs),
            partials,
            H=w2.shape[1],
            WIDTH=width,
            **tiling.arguments(pre.dtype),
        )
        grid, block = row_blocks(weights.numel(), 1)
        _sum_partials[grid](partials, slots.position, grad_weights, weights.numel(), TILES=column_tiles, **block)
    return grad_pre, hidden, grad_weights


@triton.jit(do_not_specialize_on_alignment=["weights", "order"])
def _down_backward(
    grad_rows: tl.tensor,  # [R,H]
    w2: tl.tensor,  # [E,H,I]
    weights: tl.tensor,  # [S,J]
    order: tl.tensor,
    schedule: tl.tensor,
    pre: tl.tensor,  # [R,2I], always a pointer: outside a pipelined loop, each TMA load is waited for on its own
    grad_gates: tl.tensor,  # [R,I] with a row stride of 2I
    grad_ups: tl.tensor,  # likewise
    hidden: tl.tensor,  # [R,I]
    partials: tl.tensor,  # [R,column tiles] fp32: each tile's share of the route weight's gradient
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (WIDTH + BN - 1) // BN
    BC: tl.constexpr = BN // PARTS
    row_tiles = tl.load(schedule)
    for tile in range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0)):
        expert, first, count, column_tile = read_tile(schedule, tile, row_tiles, COLUMN_TILES)
        i = tl.arange(0, BM)
        slot = tl.load(order + first + tl.minimum(i, count - 1))

        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, H, BK):
            left = load_rows(grad_rows, first, count, 0, k, H, H, BM, BK, TMA)
            right = load_weights(w2, expert, k, column_tile * BN, H, WIDTH, BK, BN, False, 1, TMA)
            total = tl.dot(left, right, total, input_precision=PRECISION)

        # Loaded before the product, the weights would hold up its first loads until the slots had arrived.
        weight = tl.load(weights + slot)[:, None]
        parts = split_columns(total, PARTS)
        partial = tl.zeros((BM,), tl.float32)
        for part in tl.static_range(PARTS):
            column = column_tile * BN + part * BC
            gate = load_rows(pre, first, count, 0, column, WIDTH, 2 * WIDTH, BM, BC, False).to(tl.float32)
            up = load_rows(pre + WIDTH, first, count, 0, column, WIDTH, 2 * WIDTH, BM, BC, False).to(tl.float32)
            sigmoid = tl.sigmoid(gate)
            silu = gate * sigmoid
            activation = silu * up
            # <grad_out, activation @ w2.T> = <grad_out @ w2, activation>, so the experts' outputs are not needed.
            partial += tl.sum(parts[part] * activation, axis=1)
            grad = parts[part] * weight
            grad_gate = grad * up * (sigmoid + silu * (1.0 - sigmoid))
            store_rows(hidden, first, count, column, activation * weight, WIDTH, WIDTH, TMA)
            store_rows(grad_ups, first, count, column, grad * silu, WIDTH, 2 * WIDTH, TMA)
            store_rows(grad_gates, first, count, column, grad_gate, WIDTH, 2 * WIDTH, TMA)
        tl.store(partials + (first + i).to(tl.int64) * COLUMN_TILES + column_tile, partial, i < count)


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
