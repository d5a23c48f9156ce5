"""The down projection's backward, with the backward of the route weights and of the activation in its epilogue."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation import Activation
from ..matrices import Matrices, Placement
from ..slots import SlotOrder
from .activate import sum_partials
from .activation import backward, fast_backward
from .blocks import (
    alternate_columns,
    gates_and_ups,
    halves_layouts,
    load_rows,
    load_weights,
    locate,
    prefetch_rows,
    rows_layout,
    split_columns,
    store_rows,
    weights_layout,
)
from .launch import Launcher, cdiv
from .schedule import count_tiles, grid_of, read_tile
from .tilings import INTERLEAVED_PART, Tiling, choose_tiling


def down_backward(
    grad_rows: Tensor,
    pre: Tensor,
    weights: Tensor,
    w2: Matrices,
    slots: SlotOrder,
    schedule: Tensor,
    kind: Activation,
    transposed: bool,
    candidate: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Carry the sorted upstream gradient [R,H] back through the down projection, the weights and the activation.

    Returns the gradient of `pre`, the weighted activations [R,I] rebuilt from it, and the gradient of `weights` [S,J].
    Spare rows are undefined.
    """
    rows, width = pre.shape[0], pre.shape[1] // kind.halves
    grad_pre, hidden = torch.empty_like(pre), pre.new_empty(rows, width)
    if rows == 0 or weights.numel() == 0:
        return grad_pre, hidden, torch.zeros_like(weights)

    base, table, placement = w2.locate()
    if candidate == "triton" and (kind.clamp or kind.function == "gelu"):  # These spill in the default tiling.
        candidate = "triton_128x256x64_tma_persistent"
    tiling = choose_tiling("down_backward", candidate, grad_rows, base, pre, hidden, unit=placement.unit)
    partials = weights.new_empty(rows, cdiv(width, tiling.n))
    launcher = _launcher(tiling, placement, kind, transposed, tiling.uses_ptx(pre.dtype))
    results = *gates_and_ups(grad_pre, kind), hidden, partials
    launcher(grid_of(slots, tiling, width), pre, grad_rows, base, table, weights, slots.order, schedule, *results)
    return grad_pre, hidden, sum_partials(partials, slots)


@functools.cache
def _launcher(tiling: Tiling, w2: Placement, kind: Activation, transposed: bool, ptx: bool) -> Launcher:
    hidden, width = (w2.width, w2.height) if transposed else (w2.height, w2.width)
    if kind.interleaved and tiling.tma:
        tiling = tiling._replace(parts=tiling.n // INTERLEAVED_PART)
    block = tiling.m, tiling.n // tiling.parts
    gates, ups = halves_layouts(width, kind, tiling, *block)
    layouts = {
        "grad_rows": rows_layout(hidden, tiling, tiling.m, tiling.k),
        "w2": weights_layout(w2, tiling, transpose=transposed),
        "grad_gates": gates,
        "grad_ups": ups,
        "hidden": rows_layout(width, tiling, *block),
    }
    sizes = {"H": hidden, "WIDTH": width, "UNIT": w2.unit}
    return Launcher(_down_backward, layouts, KIND=kind, TRANSPOSED=transposed, PTX=ptx, **sizes, **tiling.constants())


@triton.jit(do_not_specialize_on_alignment=["weights", "order"])
def _down_backward(
    pre: tl.tensor,  # [R,2I], always a pointer: outside a pipelined loop, each TMA load is waited for on its own
    grad_rows: tl.tensor,  # [R,H]
    w2: tl.tensor,  # [H,I] an expert, or [I,H] if TRANSPOSED
    table: tl.tensor,
    weights: tl.tensor,  # [S,J]
    order: tl.tensor,
    schedule: tl.tensor,
    grad_gates: tl.tensor,  # as `gates_and_ups` gives the gradient of `pre`
    grad_ups: tl.tensor,  # likewise
    hidden: tl.tensor,  # [R,I]
    partials: tl.tensor,  # [R,column tiles] fp32: each tile's share of the route weight's gradient
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    UNIT: tl.constexpr,
    PTX: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (WIDTH + BN - 1) // BN
    BC: tl.constexpr = BN // PARTS
    HALVES: tl.constexpr = KIND.halves
    STRIDE: tl.constexpr = HALVES * WIDTH
    row_tiles = count_tiles(schedule, BM)
    # Addresses that were moved out of this loop would take registers that the epilogue needs.
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), disable_licm=True):
        expert, first, count, column_tile = read_tile(schedule, tile, row_tiles, COLUMN_TILES, BM)
        start = locate(table, expert, H * WIDTH, UNIT)
        i = tl.arange(0, BM)
        slot = tl.load(order + first + tl.minimum(i, count - 1))
        if PTX and KIND.interleaved:
            prefetch_rows(pre, first, count, 2 * column_tile * BN, STRIDE, STRIDE, BM, 2 * BN)
        elif PTX:
            for half in tl.static_range(HALVES):
                prefetch_rows(pre + half * WIDTH, first, count, column_tile * BN, WIDTH, STRIDE, BM, BN)

        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, H, BK):
            left = load_rows(grad_rows, first, count, 0, k, H, H, BM, BK, TMA)
            right = load_weights(w2, expert, start, k, column_tile * BN, H, WIDTH, BK, BN, TRANSPOSED, 1, TMA)
            total = tl.dot(left, right, total, input_precision=PRECISION)

        # Loaded before the product, the weights would hold up its first loads until the slots had arrived.
        weight = tl.load(weights + slot)[:, None]
        parts = split_columns(total, PARTS)
        partial = tl.zeros((BM,), tl.float32)
        for part in tl.static_range(PARTS):
            column = column_tile * BN + part * BC
            if KIND.interleaved:
                pairs = load_rows(pre, first, count, 0, 2 * column, STRIDE, STRIDE, BM, 2 * BC, False)
                gate, up = alternate_columns(pairs.to(tl.float32))
            else:
                gate = load_rows(pre, first, count, 0, column, WIDTH, STRIDE, BM, BC, False).to(tl.float32)
                up = gate
            if grad_ups is not None:
                up = load_rows(pre + WIDTH, first, count, 0, column, WIDTH, STRIDE, BM, BC, False).to(tl.float32)
            if PTX:
                value, grad_gate, grad_up = fast_backward(parts[part] * weight, gate, up, KIND)
            else:
                value, grad_gate, grad_up = backward(parts[part] * weight, gate, up, KIND)
            # <grad_out, value @ w2.T> = <grad_out @ w2, value>, so the experts' outputs are not needed.
            partial += tl.sum(parts[part] * value, axis=1)
            store_rows(hidden, first, count, column, value * weight, WIDTH, WIDTH, TMA)
            if grad_ups is not None:
                store_rows(grad_ups, first, count, column, grad_up, WIDTH, STRIDE, TMA)
            if KIND.interleaved:
                store_rows(grad_gates, first, count, 2 * column, tl.interleave(grad_gate, grad_up), STRIDE, STRIDE, TMA)
            else:
                store_rows(grad_gates, first, count, column, grad_gate, WIDTH, STRIDE, TMA)
        tl.store(partials + (first + i).to(tl.int64) * COLUMN_TILES + column_tile, partial, i < count)
