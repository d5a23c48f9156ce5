"""Blocks of sorted rows and of weights, through TMA descriptors or through pointers.

Either way, a load gives zeros outside its group and its matrix, and a store writes nothing there. That is what
keeps undefined rows out of the results. Offsets are 64-bit, except within a block. Descriptors are built on the host,
so kernels need no scratch memory and no `triton.set_allocator`. A layout is a descriptor for any 16-bit tensor, which a
`Launcher` puts on each call's, or None for a pointer.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from ..activation import Activation
from ..matrices import Placement
from .tilings import Tiling


def rows_layout(columns: int, tiling: Tiling, height: int, width: int, stride: int = 0) -> TensorDescriptor | None:
    """How `load_rows` and `store_rows` take any number of rows of `columns`, in blocks of [height,width]."""
    if not tiling.tma:
        return None
    like = torch.empty_strided((1, columns), (stride or columns, 1), dtype=torch.bfloat16, device="meta")
    return create_ragged_descriptor(like, [height, width])


def gates_and_ups(pre: Tensor, kind: Activation) -> tuple[Tensor, Tensor | None]:
    """Where the gates and the ups begin in `pre`. Unless they lie apart, `pre` and None."""
    return pre, pre[:, pre.shape[1] // 2 :] if kind.gated and not kind.interleaved else None


def halves_layouts(columns: int, kind: Activation, tiling: Tiling, height: int, width: int) -> tuple[Any, Any]:
    """Those of `gates_and_ups`, for `columns` activations a row in blocks of `width`."""
    if kind.interleaved or not kind.gated:
        return rows_layout(kind.halves * columns, tiling, height, kind.halves * width), None
    layout = rows_layout(columns, tiling, height, width, stride=2 * columns)
    return layout, layout


def weights_layout(w: Placement, tiling: Tiling, *, transpose: bool, stack: int = 1) -> TensorDescriptor | None:
    """How `load_weights` takes `w`. Each matrix is cut into `stack` matrices of equal height."""
    if not tiling.tma:
        return None
    height, like = w.height // stack, torch.empty(0, dtype=torch.bfloat16, device="meta")
    block = [stack, tiling.n // stack, tiling.k] if transpose else [1, tiling.k, tiling.n]
    strides = [height * w.width, w.width, 1]
    if w.stacked:
        return TensorDescriptor(like, [w.experts * stack, height, w.width], strides, block)
    # Two more axes, in steps of 8 · 2^27 and of 8 elements, reach every aligned address after the base. So one
    # descriptor serves matrices that lie anywhere, as Triton's ragged descriptor serves every group of rows.
    return TensorDescriptor(like, [2**20, 2**27, stack, height, w.width], [2**30, 8, *strides], [1, 1, *block])


@triton.jit
def locate(table: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    """The elements from the base to an expert's matrix. See `Matrices.locate`."""
    return expert.to(tl.int64) * SIZE if table is None else tl.load(table + expert) * UNIT


@triton.jit
def load_rows(
    rows: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The [BR,BC] block at (skip, column) of rows[first : first + count, :WIDTH]."""
    if TMA:
        block = load_ragged(rows, first, count, [skip, column])
    else:
        i = tl.arange(0, BR)[:, None]
        j = column + tl.arange(0, BC)[None, :]
        top = rows + (first + skip).to(tl.int64) * STRIDE
        block = tl.load(top + (i * STRIDE + j), (i < count - skip) & (j < WIDTH), 0.0)
    return block


@triton.jit
def prefetch_rows(
    rows: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Start to bring a [BR,BC] block of 16-bit values into L2, a line of 128 bytes at a time. It takes no registers."""
    i = tl.minimum(tl.arange(0, BR), count - 1)[:, None]
    j = tl.minimum(column + 64 * tl.arange(0, BC // 64), WIDTH - 1)[None, :]
    lines = (rows + first.to(tl.int64) * STRIDE + (i * STRIDE + j)).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def store_rows(
    rows: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Round `block` and write it at (0, column) of rows[first : first + count, :WIDTH]."""
    if TMA:
        # This is Triton's store_ragged, which its interpreter cannot run.
        outer, end, row = to_ragged_indices(first, count, 0)
        rows.store([outer, end, row, column], block.to(rows.dtype).reshape(1, 1, block.shape[0], block.shape[1]))
    else:
        i = tl.arange(0, block.shape[0])[:, None]
        j = column + tl.arange(0, block.shape[1])[None, :]
        top = rows + first.to(tl.int64) * STRIDE
        tl.store(top + (i * STRIDE + j), block.to(rows.dtype.element_ty), (i < count) & (j < WIDTH))


@triton.jit
def load_weights(
    w: tl.tensor,
    expert: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
    column: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    STACK: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The [BK,BN] block at (k, column) of an expert's matrix, which is [K,N], or [STACK,N,K] with TRANSPOSE.

    `start` is what `locate` gave. With STACK = 2 the block holds the same BN/2 columns of two matrices side by side,
    so one dot gives matching gate and up values although the weights are not interleaved.
    """
    if TMA:
        within = [column, k] if TRANSPOSE else [k, column]
        if len(w.shape) == 3:
            block = w.load([expert * STACK, within[0], within[1]])
        else:
            block = w.load([(start >> 30).to(tl.int32), (start >> 3 & 2**27 - 1).to(tl.int32), 0, within[0], within[1]])
        block = block.reshape(BN, BK).T if TRANSPOSE else block.reshape(BK, BN)
    else:
        i = k + tl.arange(0, BK)[:, None]
        lane = tl.arange(0, BN)[None, :]
        if TRANSPOSE:
            j = column + lane % (BN // STACK)
            offset = ((lane // (BN // STACK)).to(tl.int64) * N + j) * K + i
        else:
            j = column + lane
            offset = i.to(tl.int64) * N + j
        block = tl.load(w + start + offset, (i < K) & (j < N), 0.0)
    return block


@triton.jit
def halve_columns(block: tl.tensor) -> tl.tuple:
    # Each thread holds the same places in both halves of a wgmma accumulator, so no data moves.
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def alternate_columns(block: tl.tensor) -> tl.tuple:
    """The even and the odd columns. Each thread holds pairs of neighbours in an accumulator, so no data moves."""
    return block.reshape(block.shape[0], block.shape[1] // 2, 2).split()


@triton.jit
def split_columns(block: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """`block` as a tuple of PARTS blocks, from left to right."""
    if PARTS == 1:
        parts = (block,)
    else:
        left, right = halve_columns(block)
        parts = split_columns(left, PARTS // 2) + split_columns(right, PARTS // 2)
    return parts
