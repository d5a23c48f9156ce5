"""Rectangular blocks of a checkpoint's global tensors, and the geometry that saving and loading need."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from torch import Tensor

Shape = tuple[int, ...]


class Block(NamedTuple):
    """The part of a global tensor that `data` holds. Leading axes that `data` lacks, layer and expert, have size 1."""

    key: str
    global_shape: Shape
    offset: Shape
    data: Tensor
    writes: bool  # Of the ranks that hold this block, exactly one writes it.
    padded: bool  # The saved tensor may have another size, as a padded vocabulary does. The rest loads as zeros.

    @property
    def leading_axes(self) -> int:
        return len(self.offset) - self.data.ndim

    @property
    def size(self) -> Shape:
        return (1,) * self.leading_axes + tuple(self.data.shape)


def block_of(shard: ShardedTensor) -> Block:
    shape, offset = tuple(shard.global_shape), tuple(shard.global_offset)
    return Block(
        shard.key, shape, offset, shard.data.detach(), is_main_replica(shard.replica_id), shard.allow_shape_mismatch
    )


def boxes_of_range(shape: Shape, start: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and sizes of the boxes that make up `tensor.flatten()[start:end]`, in order.

    For a matrix these are the end of a row, some whole rows, and the start of a row.
    """
    if start >= end:
        return
    if end - start == math.prod(shape):
        yield (0,) * len(shape), shape
        return
    row = math.prod(shape[1:])
    while start < end:
        index, within = divmod(start, row)
        if within == 0 and (rows := (end - start) // row):
            yield (index, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            stop = min(end - index * row, row)
            for offset, size in boxes_of_range(shape[1:], within, stop):
                yield (index, *offset), (1, *size)
            start = index * row + stop


def runs(blocks: Iterable[Block], max_bytes: int) -> Iterator[list[Block]]:
    """Groups equal blocks that follow each other along their last leading axis, such as a rank's small experts."""
    lines = collections.defaultdict(list)
    for block in blocks:
        if (axis := block.leading_axes - 1) < 0:
            yield [block]
        else:
            lines[block.key, block.offset[:axis], block.offset[axis + 1 :], block.data.shape].append(block)
    for line in lines.values():
        line.sort(key=lambda block: block.offset)
        axis, longest, run = line[0].leading_axes - 1, max_bytes // max(line[0].data.nbytes, 1), line[:1]
        for block in line[1:]:
            if len(run) >= longest or block.offset[axis] != run[-1].offset[axis] + 1:
                yield run
                run = []
            run.append(block)
        yield run


def cover_exactly(shape: Sequence[int], boxes: Iterable[tuple[Sequence[int], Sequence[int]]]) -> bool:
    """Whether the boxes, as offsets and sizes, hold each element of `shape` once. The cost is linear in their number.

    Differencing a box's indicator function along every axis leaves +1 or -1 at its corners, and loses nothing. So the
    boxes add up to the whole exactly if their signed corners do.
    """
    signs = [math.prod(corner) for corner in itertools.product((1, -1), repeat=len(shape))]
    corners: dict[Shape, int] = collections.defaultdict(int)
    for weight, some in ((1, boxes), (-1, [([0] * len(shape), shape)])):
        for offset, size in some:
            ends = [(start, start + length) for start, length in zip(offset, size, strict=True)]
            for corner, sign in zip(itertools.product(*ends), signs, strict=True):
                corners[corner] += weight * sign
    return not any(corners.values())


def overlap(block: Block, offset: Sequence[int], size: Sequence[int]) -> tuple[Tensor, tuple[Any, ...]] | None:
    """The view of `block.data` that lies in a box, and the index of the same elements in the box's own tensor."""
    lead = block.leading_axes
    mine, theirs = [], []
    for at, length, start, extent in zip(
        block.offset[lead:], block.data.shape, offset[lead:], size[lead:], strict=True
    ):
        low, high = max(at, start), min(at + length, start + extent)
        if low >= high:
            return None
        mine.append(slice(low - at, high - at))
        theirs.append(slice(low - start, high - start))
    return block.data[tuple(mine)], (*(block.offset[axis] - offset[axis] for axis in range(lead)), *theirs)
