"""Blocks of sorted rows and of weights, through TMA descriptors or through pointers.

Either way, a load gives zeros outside its group and its matrix, and a store writes nothing there. That is what
keeps undefined rows out of the results. Offsets are 64-bit, except within a block. Descriptors are built on the host,
so kernels need no scratch memory and no `triton.set_allocator`.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import Tiling


def rows_argument(rows: Tensor, tiling: Tiling, height: int, width: int) -> Any:
    """`rows` [R,W] as `load_rows` and `store_rows` take it."""
    return create_ragged_descriptor(rows, [height, width]) if tiling.tma else rows


def weights_argument(w: Tensor, tiling: Tiling, *, transpose: bool, stack: int = 1) -> Any:
    """`w` as `load_weights` takes it."""
    block = [stack, tiling.n // stack, tiling.k] if transpose else [1, tiling.k, tiling.n]
    return TensorDescriptor.from_tensor(w, block) if tiling.tma else w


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
    """The [BK,BN] block at (k, column) of an expert's matrix; `w` is [E,K,N], or [E·STACK,N,K] with TRANSPOSE.

    With STACK = 2 the block holds the same BN/2 columns of two matrices side by side, so one dot gives matching
    gate and up values although the weights are not interleaved.
    """
    if TMA:
        if TRANSPOSE:
            block = w.load([expert * STACK, column, k]).reshape(BN, BK).T
        else:
            block = w.load([expert, k, column]).reshape(BK, BN)
    else:
        i = k + tl.arange(0, BK)[:, None]
        lane = tl.arange(0, BN)[None, :]
        if TRANSPOSE:
            j = column + lane % (BN // STACK)
            offset = ((expert.to(tl.int64) * STACK + lane // (BN // STACK)) * N + j) * K + i
        else:
            j = column + lane
            offset = (expert.to(tl.int64) * K + i) * N + j
        block = tl.load(w + offset, (i < K) & (j < N), 0.0)
    return block


@triton.jit
def halve_columns(block: tl.tensor) -> tl.tuple:
    # Each thread holds the same places in both halves of a wgmma accumulator, so no data moves.
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def split_columns(block: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """`block` as a tuple of PARTS blocks, from left to right."""
    tl.static_assert((PARTS == 1 or PARTS == 2) or PARTS == 4)
    if PARTS == 1:
        parts = (block,)
    elif PARTS == 2:
        parts = halve_columns(block)
    else:
        left, right = halve_columns(block)
        first, second = halve_columns(left)
        third, fourth = halve_columns(right)
        parts = (first, second, third, fourth)  # type: ignore[assignment]
    return parts
