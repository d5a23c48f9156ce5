"""A few programs share each matrix, and end at once if it is masked out."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..matrices import Matrices
from .launch import cdiv, launch, next_power_of_2

BLOCK = 4096
PROGRAMS = 64  # for one matrix


def push_matrices(
    own: Matrices, buffers: tuple[Tensor, ...], addresses: Tensor, wanted: Tensor, start: int, dtype: torch.dtype
) -> None:
    _move(own, addresses, wanted, start, dtype, push=True)


def add_peer_matrices(
    own: Matrices, buffers: tuple[Tensor, ...], addresses: Tensor, wanted: Tensor, start: int, dtype: torch.dtype
) -> None:
    _move(own, addresses, wanted, start, dtype, push=False)


def clear_matrices(stack: Tensor, wanted: Tensor) -> None:
    grid, block = _blocks(len(stack), stack[0].numel())
    launch(_clear_matrices, grid, stack, wanted, **block)


def _move(own: Matrices, addresses: Tensor, wanted: Tensor, start: int, dtype: torch.dtype, push: bool) -> None:
    (base, table, placement), ranks = own.locate(), len(wanted)
    grid, block = _blocks(own.count, own.height * own.width)
    constants = {"THEIRS": getattr(tl, str(dtype).removeprefix("torch.")), "UNIT": placement.unit, "PUSH": push}
    sizes = {"P": ranks, "BP": next_power_of_2(ranks), "E": own.count}
    launch(_move_matrices, grid, base, table, addresses, wanted, start, **constants, **sizes, **block)


def _blocks(count: int, size: int) -> tuple[tuple[int, int], dict[str, Any]]:
    block = min(next_power_of_2(size), BLOCK)
    return (min(cdiv(size, block), PROGRAMS), count), {"SIZE": size, "B": block}


@triton.jit(do_not_specialize=["start"], do_not_specialize_on_alignment=["table", "addresses", "wanted"])
def _move_matrices(
    base: tl.tensor,
    table: tl.tensor,
    addresses: tl.tensor,
    wanted: tl.tensor,
    start: tl.int64,
    THEIRS: tl.constexpr,
    UNIT: tl.constexpr,
    PUSH: tl.constexpr,
    P: tl.constexpr,
    BP: tl.constexpr,
    E: tl.constexpr,
    SIZE: tl.constexpr,
    B: tl.constexpr,
) -> None:
    expert, ranks = tl.program_id(1).to(tl.int64), tl.arange(0, BP)
    holders = tl.where(tl.load(wanted + ranks * E + expert, ranks < P, 0) != 0, ranks, P)
    if tl.min(holders) < P:
        own = base + (expert * SIZE if table is None else tl.load(table + expert) * UNIT)
        for block in range(tl.program_id(0), tl.cdiv(SIZE, B), tl.num_programs(0)):
            i = tl.cast(block, tl.int64) * B + tl.arange(0, B)
            mine, total = tl.load(own + i, i < SIZE), tl.zeros((B,), THEIRS)
            peer = tl.min(holders)
            while peer < P:
                # The compiler knows nothing of an address read from memory, and would move one element at a time.
                stack = tl.multiple_of((tl.load(addresses + peer) + start).to(tl.pointer_type(THEIRS)), 16)
                if PUSH:
                    tl.store(stack + expert * SIZE + i, mine.to(THEIRS), i < SIZE)
                else:
                    total += tl.load(stack + expert * SIZE + i, i < SIZE, 0.0)
                peer = tl.min(tl.where(holders > peer, holders, P))
            if not PUSH:
                tl.store(own + i, (mine.to(THEIRS) + total).to(base.dtype.element_ty), i < SIZE)


@triton.jit(do_not_specialize_on_alignment=["wanted"])
def _clear_matrices(stack: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, B: tl.constexpr) -> None:
    expert = tl.program_id(1).to(tl.int64)
    if tl.load(wanted + expert) != 0:
        for block in range(tl.program_id(0), tl.cdiv(SIZE, B), tl.num_programs(0)):
            i = tl.cast(block, tl.int64) * B + tl.arange(0, B)
            tl.store(stack + expert * SIZE + i, 0.0, i < SIZE)
