"""The geometry of checkpoint blocks, against counting each element."""

import math
import random

import pytest
import torch

from moe_plugin.megatron.checkpoint.blocks import Block, boxes_of_range, cover_exactly, runs


def index_of(offset, size):
    return tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))


@pytest.mark.parametrize("shape", [(), (7,), (4, 5), (3, 1, 4), (2, 3, 2, 2)])
def test_the_boxes_of_every_range_are_its_elements_in_order(shape):
    whole = torch.arange(math.prod(shape)).view(shape)
    for start in range(whole.numel()):
        for end in range(start, whole.numel() + 1):
            boxes = list(boxes_of_range(shape, start, end))
            assert [n for box in boxes for n in whole[index_of(*box)].flatten().tolist()] == list(range(start, end))
            assert len(boxes) <= max(1, 2 * len(shape) - 1)


def test_a_cover_is_exact_only_if_it_counts_each_element_once():
    chance, shape, verdicts = random.Random(0), (3, 4, 2), set()
    for _ in range(300):
        cut = chance.randrange(25)
        boxes = [*boxes_of_range(shape, 0, cut), *boxes_of_range(shape, cut, 24)]
        _, size = boxes.pop(chance.randrange(len(boxes)))
        boxes.append(([chance.randint(0, whole - part) for whole, part in zip(shape, size, strict=True)], size))
        counts = torch.zeros(shape)
        for box in boxes:
            counts[index_of(*box)] += 1
        verdicts.add(exact := bool((counts == 1).all()))
        assert cover_exactly(shape, boxes) == exact
    assert verdicts == {True, False}


def test_runs_join_neighbours_up_to_their_size():
    places = [(0, 5), (0, 0), (0, 1), (0, 2), (0, 3), (1, 4)]
    blocks = [Block("w", (2, 6, 2), (*place, 0), torch.zeros(2), True, False) for place in places]
    found = [[block.offset[:2] for block in run] for run in runs(blocks, 24)]
    assert found == [[(0, 0), (0, 1), (0, 2)], [(0, 3)], [(0, 5)], [(1, 4)]]
