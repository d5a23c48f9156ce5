"""The row tiles of a grouped product, listed on the device so that the host never learns the group sizes.

A schedule is int32: the number of tiles, then (expert, first row, rows left in the group) for each. Offsets
[0, 5, 5, 135] in tiles of 128 give [3, 0,0,5, 2,5,130, 2,133,2]. Entries past the last tile are undefined.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder
from .launch import OPTIONS, on_device_of


def schedule_tiles(slots: SlotOrder, height: int) -> tuple[Tensor, int]:
    """The schedule for tiles of `height` rows, and a bound on their number that holds for any routing."""
    rows, experts = slots.order.shape[0], slots.offsets.shape[0] - 1
    bound = (rows + min(experts, rows) * (height - 1)) // height
    schedule = torch.empty(1 + 3 * bound, dtype=torch.int32, device=slots.offsets.device)
    with on_device_of(schedule):
        _schedule[(experts,)](
            slots.offsets, schedule, E=experts, BE=triton.next_power_of_2(experts), BM=height, **OPTIONS
        )
    return schedule, bound


@triton.jit(do_not_specialize_on_alignment=["offsets"])
def _schedule(offsets: tl.tensor, schedule: tl.tensor, E: tl.constexpr, BE: tl.constexpr, BM: tl.constexpr) -> None:
    expert = tl.program_id(0)
    others = tl.arange(0, BE)
    sizes = tl.load(offsets + others + 1, others < expert, 0) - tl.load(offsets + others, others < expert, 0)
    before = tl.sum(tl.cdiv(sizes, BM))
    start = tl.load(offsets + expert)
    size = tl.load(offsets + expert + 1) - start
    tiles = tl.cdiv(size, BM)
    if expert == E - 1:
        tl.store(schedule, before + tiles)
    for done in range(0, tiles, 128):
        tile = done + tl.arange(0, 128)
        entry = schedule + 1 + 3 * (before + tile)
        tl.store(entry, expert, tile < tiles)
        tl.store(entry + 1, start + tile * BM, tile < tiles)
        tl.store(entry + 2, size - tile * BM, tile < tiles)


@triton.jit
def tile_coordinates(tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr) -> tl.tuple:
    """Walk bands of 8 row tiles column by column, so that programs that run together share operands in L2."""
    top = tile // (8 * COLUMN_TILES) * 8
    # A pipelined loop may work out a tile past the last, which must not divide by zero.
    height = tl.maximum(tl.minimum(row_tiles - top, 8), 1)
    within = tile % (8 * COLUMN_TILES)
    return top + within % height, within // height


@triton.jit
def read_tile(schedule: tl.tensor, tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr) -> tl.tuple:
    """The tile's expert, its first row, the rows from there to the group's end, and its column tile."""
    row_tile, column_tile = tile_coordinates(tile, row_tiles, COLUMN_TILES)
    entry = schedule + 1 + 3 * row_tile
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), column_tile
