"""The order of work in the grouped products, listed on the device so that the host never learns the group sizes.

One launch serves all six products. A schedule is [n,3] int32, and each column is a list. The first two list the row
tiles of 64 and of 128 rows: their number, then (expert, first row, rows left in the group) for each. Offsets
[0, 5, 5, 135] in tiles of 128 give [3, 0,0,5, 2,5,130, 2,133,2]. The third lists the experts, the heaviest first.
Entries past the end of a list are undefined.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..slots import SlotOrder, most_tiles, schedule_shape
from .launch import Launcher, next_power_of_2
from .tilings import Tiling


def schedule_tiles(slots: SlotOrder) -> Tensor:
    experts = slots.experts
    schedule = slots.offsets.new_empty(*schedule_shape(slots.order.shape[0], experts))
    _launcher(experts)((experts,), slots.offsets, schedule)
    return schedule


@functools.cache
def _launcher(experts: int) -> Launcher:
    return Launcher(_schedule, E=experts, BE=next_power_of_2(experts))


def grid_of(slots: SlotOrder, tiling: Tiling, columns: int) -> tuple[int]:
    """For a product that gives each sorted row so many `columns`."""
    order = slots.order
    return tiling.grid(most_tiles(order.shape[0], slots.experts, tiling.m) * -(-columns // tiling.n), order.device)


@triton.jit(do_not_specialize_on_alignment=["offsets"])
def _schedule(offsets: tl.tensor, schedule: tl.tensor, E: tl.constexpr, BE: tl.constexpr) -> None:
    expert = tl.program_id(0)
    others = tl.arange(0, BE)
    sizes = tl.load(offsets + others + 1, others < E, 0) - tl.load(offsets + others, others < E, 0)
    start = tl.load(offsets + expert)
    size = tl.load(offsets + expert + 1) - start
    ahead = (sizes > size) | ((sizes == size) & (others < expert))
    tl.store(schedule + 3 * tl.sum(ahead.to(tl.int32)) + 2, expert)
    for column in tl.static_range(2):
        height = 64 << column
        before = tl.sum(tl.where(others < expert, tl.cdiv(sizes, height), 0))
        tiles = tl.cdiv(size, height)
        if expert == E - 1:
            tl.store(schedule + column, before + tiles)
        for done in range(0, tiles, 128):
            tile = done + tl.arange(0, 128)
            entry = schedule + column + 3 * (1 + 3 * (before + tile))
            tl.store(entry, expert, tile < tiles)
            tl.store(entry + 3, start + tile * height, tile < tiles)
            tl.store(entry + 6, size - tile * height, tile < tiles)


@triton.jit
def expert_by_load(schedule: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.load(schedule + 3 * place + 2)


@triton.jit
def count_tiles(schedule: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    tl.static_assert(BM == 64 or BM == 128)
    return tl.load(schedule + BM // 128)


@triton.jit
def tile_coordinates(tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr) -> tl.tuple:
    """Walk bands of 8 row tiles column by column, so that programs that run together share operands in L2."""
    top = tile // (8 * COLUMN_TILES) * 8
    # A pipelined loop may work out a tile past the last, which must not divide by zero.
    height = tl.maximum(tl.minimum(row_tiles - top, 8), 1)
    within = tile % (8 * COLUMN_TILES)
    return top + within % height, within // height


@triton.jit
def read_tile(
    schedule: tl.tensor, tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr, BM: tl.constexpr
) -> tl.tuple:
    """The tile's expert, its first row, the rows from there to the group's end, and its column tile."""
    row_tile, column_tile = tile_coordinates(tile, row_tiles, COLUMN_TILES)
    entry = schedule + BM // 128 + 3 * (1 + 3 * row_tile)
    return tl.load(entry), tl.load(entry + 3), tl.load(entry + 6), column_tile
