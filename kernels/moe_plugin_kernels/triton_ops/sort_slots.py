"""A stable counting sort, without atomics.

Each program owns one stretch of the slots and counts its experts. A prefix sum down that table, and one across the
totals, tell each program where its slots of each expert begin, and it then numbers them in order.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder
from . import launch
from .launch import Launcher, cdiv, next_power_of_2, token_block


def count_slots(experts: Tensor, num_experts: int) -> Tensor:
    """The int64 histogram `[E]` of `experts`, less those that are -1."""
    if experts.numel() == 0:
        return experts.new_zeros(num_experts, dtype=torch.int64)
    return _histogram(experts, num_experts)[0]


def sort_slots(experts: Tensor, num_experts: int, rows: int) -> SlotOrder:
    """Sort the slots of `experts` [S,J] stably. Slots that sort past `rows` are missing from the order."""
    order, position = experts.new_empty(rows, dtype=torch.int32), experts.new_empty(*experts.shape, dtype=torch.int32)
    offsets, count = order.new_empty(num_experts + 1), experts.numel()
    if count == 0:
        return SlotOrder(order, position, offsets.zero_())
    totals, table, each, placing = _histogram(experts, num_experts)
    placing((table.shape[0],), experts, table, totals, order, position, offsets, rows, count, each)
    return SlotOrder.unchecked(order, position, offsets)


def _histogram(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, int, Launcher]:
    """Each expert's slots `[E]`, those before each stretch `[programs,E]`, a stretch's blocks, and the last kernel."""
    (counting, scanning, placing), count = _launchers(num_experts, launch.SORTING_PROGRAMS), experts.numel()
    blocks = cdiv(count, counting.constants["BT"])
    each = cdiv(blocks, launch.SORTING_PROGRAMS)
    programs = cdiv(blocks, each)
    table = experts.new_empty(programs, num_experts, dtype=torch.int32)
    totals = experts.new_empty(num_experts, dtype=torch.int64)
    counting((programs,), experts, table, count, each)
    scanning((cdiv(num_experts, 8),), table, totals, programs)
    return totals, table, each, placing


@functools.cache
def _launchers(experts: int, programs: int) -> tuple[Launcher, Launcher, Launcher]:
    lanes = next_power_of_2(experts)
    block = token_block(lanes, elements=2048) | {"E": experts, "BE": lanes}
    scanning = Launcher(_scan_counts, E=experts, BP=programs, BE=8)
    # Left to itself, Triton 3.6 spills at 64 experts. With more than 64 registers, an H100 could not hold all
    # programs of 8 warps at once.
    placing = Launcher(_place_slots, **block, **launch.register_limit(64))
    return Launcher(_count_slots, **block), scanning, placing


@triton.jit
def _read_block(
    experts: tl.tensor, count: tl.tensor, blocks: tl.tensor, block: tl.tensor, BE: tl.constexpr, BT: tl.constexpr
) -> tl.tuple:
    """The slots `[BT]` of this program's `block`, and their experts one-hot `[BT,BE]`."""
    slot = (tl.program_id(0).to(tl.int64) * blocks + block) * BT + tl.arange(0, BT)
    # Not the load's `other`, which would make 255 of -1 in uint8.
    expert = tl.where(slot < count, tl.load(experts + slot, slot < count, 0).to(tl.int32), -1)
    return slot, (expert[:, None] == tl.arange(0, BE)[None, :]).to(tl.int32)


@triton.jit(do_not_specialize=["count", "blocks"], do_not_specialize_on_alignment=["experts"])
def _count_slots(
    experts: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    E: tl.constexpr,
    BE: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    hits = tl.zeros((BT, BE), tl.int32)
    for block in range(blocks):
        hits += _read_block(experts, count, blocks, block, BE, BT)[1]
    j = tl.arange(0, BE)
    tl.store(table + tl.program_id(0).to(tl.int64) * E + j, tl.sum(hits, axis=0), j < E)


@triton.jit(do_not_specialize=["programs"])
def _scan_counts(
    table: tl.tensor, totals: tl.tensor, programs: tl.tensor, E: tl.constexpr, BP: tl.constexpr, BE: tl.constexpr
) -> None:
    i, j = tl.arange(0, BP)[:, None], tl.program_id(0) * BE + tl.arange(0, BE)[None, :]
    cells, inside = table + i.to(tl.int64) * E + j, (i < programs) & (j < E)
    counts = tl.load(cells, inside, 0)
    tl.store(cells, tl.cumsum(counts, axis=0) - counts, inside)
    tl.store(totals + j, tl.sum(counts, axis=0, keep_dims=True).to(tl.int64), j < E)


@triton.jit(do_not_specialize=["rows", "count", "blocks"], do_not_specialize_on_alignment=["experts"])
def _place_slots(
    experts: tl.tensor,
    table: tl.tensor,
    totals: tl.tensor,
    order: tl.tensor,
    position: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    E: tl.constexpr,
    BE: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    j = tl.arange(0, BE)
    sizes = tl.load(totals + j, j < E, 0).to(tl.int32)
    ends = tl.cumsum(sizes, axis=0)
    if tl.program_id(0) == 0:
        tl.store(offsets, 0)
        tl.store(offsets + 1 + j, ends, j < E)
    free = ends - sizes + tl.load(table + tl.program_id(0).to(tl.int64) * E + j, j < E, 0)
    for block in range(blocks):
        slot, hits = _read_block(experts, count, blocks, block, BE, BT)
        # A slot with no expert sums to nothing, which makes -1.
        row = tl.sum(hits * (free[None, :] + tl.cumsum(hits, axis=0)), axis=1) - 1
        tl.store(position + slot, row, slot < count)
        tl.store(order + row, slot.to(tl.int32), (row >= 0) & (row < rows))
        free += tl.sum(hits, axis=0)
