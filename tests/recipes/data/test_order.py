import math
from collections import Counter

import numpy as np
import pytest

from moe_plugin_recipes.data.order import Blend, Split, shuffled


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 16, 17, 1000])
def test_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, "key") for index in range(count)) == list(range(count))


def test_shuffle_of_a_huge_range_is_even_and_forgets_neighbours():
    places = np.array([shuffled(index, 10**13, "key") for index in range(2000)]) / 10**13
    assert np.histogram(places, bins=10, range=(0, 1))[0].min() > 150
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.08


@pytest.mark.parametrize("count", [2, 3, 65, 129, 1001])
@pytest.mark.parametrize("fraction", [1e-9, 0.1, 0.5, 0.999])
def test_split_uses_each_sequence_once(count, fraction):
    split = Split(count, fraction)
    training = [split.training_position(index) for index in range(split.training)]
    held_out = [split.held_out_position(index) for index in range(split.held_out)]
    assert training and held_out and abs(len(held_out) - count * fraction) <= 1
    assert sorted(training + held_out) == list(range(count))


@pytest.mark.parametrize("weights", [(1,), (0.3, 0.7), (1000, 1, 1), (5, 0.01, 3, 2, 8, 1, 1 / 3)])
def test_blend_follows_its_weights_in_every_prefix(weights):
    blend, drawn = Blend(weights), Counter()
    bound = math.ceil(math.log2(len(weights))) / 2 + 1e-9
    for index in range(2000):
        part, earlier = blend.locate(index)
        assert earlier == drawn[part]
        drawn[part] += 1
        assert all(abs(drawn[n] - (index + 1) * weight / sum(weights)) <= bound for n, weight in enumerate(weights))
