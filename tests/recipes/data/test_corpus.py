import math
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def counting(corpus, megatron_data):
    """1,000 sequences of 10 tokens, in which each token is its own position."""
    return corpus(megatron_data("count", [range(10_000)]), length=9, vocab_size=10_000, validation_fraction=0.1)


def starts(sequences, indices):
    return [int(sequences[index][0]) for index in indices]


def test_each_epoch_reshuffles_exactly_what_is_not_held_out(counting):
    held_out = {token for sequence in counting.validation(100) for token in sequence}
    assert len(held_out) == 1000
    orders = set()
    for seed, epoch in [(0, 0), (0, 1), (1, 0), (0, 10**18)]:
        tokens = np.concatenate([counting.training(seed)[900 * epoch + index] for index in range(900)])
        assert sorted(tokens) == sorted(set(range(10_000)) - held_out)
        orders.add(tokens.tobytes())
    assert len(orders) == 4


def test_validation_is_spread_out_and_wraps_round(counting):
    assert len(counting.validation(250)) == len(list(counting.validation(250))) == 250
    every = starts(counting.validation(250), range(250))
    assert every[:150] == every[100:]
    assert every[:20] == starts(counting.validation(20), range(20))
    assert {start // 2500 for start in every[:20]} == {0, 1, 2, 3}


def test_order_and_fingerprint_are_stable(counting):
    # Checkpoints rely on both. If the order must change, raise `order.VERSION` with it.
    assert starts(counting.training(7), [0, 1, np.int32(2), 10**12]) == [7800, 9770, 1190, 9970]
    assert starts(counting.validation(3), range(3)) == [9440, 8340, 8810]
    assert counting.fingerprint == "5cb0966ea33440298f3e597eddc9b183"


def test_negative_training_index_is_an_error(counting):
    with pytest.raises(IndexError):
        counting.training(0)[-1]


@pytest.mark.parametrize(("weights", "expected"), [(None, 25), ((9, 1), 90)])
def test_blend_of_text_and_megatron_data(corpus, megatron_data, weights, expected):
    Path("a").write_text("a" * 1700)
    data = corpus(("a", megatron_data("b", [[98] * 5100])), weights=weights)
    for sequences in (data.training(0), data.validation(100)):
        assert starts(sequences, range(100)).count(ord("a")) == expected


def test_unigram_entropy_counts_only_predicted_tokens(corpus):
    Path("a").write_text("Xaabc" * 100)
    assert corpus("a", length=4).unigram_entropy(7) == pytest.approx(1.5 * math.log(2))


def test_smallest_corpus_works_and_a_smaller_one_is_told_the_size(corpus, refused):
    Path("a").write_text("x" * 33)
    assert corpus("a", length=16).training(0)[5].shape == (17,)
    Path("a").write_text("x" * 32)
    assert "has 33 tokens, but one training and one validation sequence need 34" in refused("a", length=16)


def test_fingerprint_ignores_places_and_notices_all_that_moves_a_token(corpus, prose):
    for seed, name in enumerate("abc"):
        Path(name).write_text(prose(500, seed))
    shutil.copy("a", "moved")
    base = {"path": ("a", "b"), "weights": (3, 7)}
    assert corpus(("moved", "b"), weights=(0.3, 0.7), cache_dir="other").fingerprint == corpus(**base).fingerprint
    changes = [{}, {"path": ("a", "c")}, {"path": ("b", "a")}, {"weights": (1, 1)}]
    changes += [{"length": 8}, {"validation_fraction": 0.3}]
    assert len({corpus(**base | change).fingerprint for change in changes}) == len(changes)


def test_data_set_reaches_a_worker_without_its_tokens(corpus, prose):
    Path("a").write_text(prose(10_000))
    training = corpus("a").training(0)
    pickled, expected = pickle.dumps(training), training[3]
    del training
    assert len(pickled) < 5000
    np.testing.assert_array_equal(pickle.loads(pickled)[3], expected)


def test_text_needs_neither_torch_nor_megatron():
    code = "from moe_plugin_recipes.data import *; open_corpus(DataConfig(), 8).training(0)[0]; import sys; "
    subprocess.run([sys.executable, "-c", code + "assert not {'torch', 'megatron'} & set(sys.modules)"], check=True)
