import gc
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from moe_plugin.errors import ConfigError
from moe_plugin_recipes.data.indexed import SCANNED_TOKENS

# Megatron's reader prints a traceback from its destructor unless it is handled with care.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
@pytest.mark.parametrize("path", ["d/a.v1", "d/a.v1.bin", "d/a.v1.idx", "d"])
def test_data_is_read_in_place_across_documents(corpus, megatron_data, path, dtype):
    Path("d").mkdir()
    megatron_data("d/a.v1", np.split(np.arange(40_000, 40_100), [3, 3, 47]), dtype)
    data = corpus(path, length=9, vocab_size=40_100)
    sequences = [data.training(0)[index] for index in range(9)] + list(data.validation(1))
    assert sorted(sequence.tolist() for sequence in sequences) == np.arange(40_000, 40_100).reshape(10, 10).tolist()
    assert sequences[0].dtype == np.int64
    assert not Path(".cache").exists()


def test_shards_join_up_and_hold_no_descriptors(corpus, megatron_data):
    for number in range(25):
        megatron_data(f"{number:02}", [np.arange(4) + 4 * number])
    megatron_data("10-empty", [])
    before = len(os.listdir("/dev/fd"))
    data = corpus("*.bin", length=9)
    assert len(os.listdir("/dev/fd")) <= before
    training = pickle.loads(pickle.dumps(data.training(0)))
    sequences = [training[index] for index in range(9)] + list(data.validation(1))
    assert sorted(sequence.tolist() for sequence in sequences) == np.arange(100).reshape(10, 10).tolist()


def test_one_id_beyond_the_vocabulary_is_refused_with_the_fix(corpus, refused, megatron_data):
    ids = np.ones(1_000_000, np.int32)
    ids[654_321] = 256
    message = refused(megatron_data("a", [ids]))
    assert "id 256" in message and "data.tokenizer" in message and "data.vocab_size" in message
    assert corpus("a", vocab_size=257).vocab_size == 257


def test_large_data_is_sampled_at_the_start_and_checked_when_read(corpus, refused, megatron_data):
    ids = np.zeros(SCANNED_TOKENS + 1, np.uint8)
    ids[-1] = 200
    assert "id 200" in refused(megatron_data("a", [ids], np.uint8), vocab_size=100)
    data = corpus("a")
    os.truncate("a.bin", 10)
    with pytest.raises(ConfigError, match="truncated"):
        data.training(0)[0]


@pytest.mark.parametrize(
    ("file", "damage", "expected"),
    [
        ("a.bin", lambda data: data[:-4], "a.bin has 396 bytes where its .idx describes 400"),
        ("a.bin", lambda data: data + data, "a.bin has 800 bytes"),
        ("a.bin", lambda data: b"", "a.bin has 0 bytes"),
        ("a.bin", lambda data: b"\xff" * 400, "negative id -1"),
        ("a.idx", lambda data: data[:-4], "a.idx is damaged"),
        ("a.idx", lambda data: data[:20], "a.idx is damaged"),
        ("a.idx", lambda data: b"", "a.idx is damaged"),
        ("a.idx", lambda data: data[:17] + b"\7" + data[18:], "holds float32"),
    ],
)
def test_damage_is_refused(refused, megatron_data, file, damage, expected):
    megatron_data("a", [range(50), range(50)])
    Path(file).write_bytes(damage(Path(file).read_bytes()))
    assert expected in refused("a")
    gc.collect(1)


def test_fingerprint_follows_the_ids(corpus, megatron_data):
    first, copy = (corpus(megatron_data(name, [range(100)])).fingerprint for name in "ab")
    assert first == copy != corpus(megatron_data("a", [range(1, 101)])).fingerprint
