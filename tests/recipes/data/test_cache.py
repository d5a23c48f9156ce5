import os
import resource
import shutil
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest

from moe_plugin.errors import StorageError
from moe_plugin_recipes.data.cache import HASHED_BYTES

OPEN = "import sys; from moe_plugin_recipes.data import *; print(open_corpus(DataConfig(sys.argv[1]), 16).fingerprint)"


def start(path, **options):
    return subprocess.Popen(
        [sys.executable, "-c", OPEN, path], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def cached(suffix):
    return list(Path(".cache").rglob(f"*.{suffix}"))


@pytest.fixture
def slow_file():
    """Small, but with so many records that tokenising lasts long enough to be interrupted."""
    Path("a.jsonl").write_text("".join(f'{{"text": "{number}"}}\n' for number in range(100_000)))
    return "a.jsonl"


def wait_until_writing(process):
    while not cached("partial"):
        assert process.poll() is None
        time.sleep(0.002)


@pytest.mark.parametrize("size", [1000, HASHED_BYTES + 1])
def test_cache_is_reused_until_the_file_changes_even_with_its_size_and_date_kept(corpus, size):
    Path("a").write_bytes(b"a" * size)
    first = corpus("a").fingerprint
    (file,) = cached("tokens")
    folder_written = file.parent.stat().st_mtime_ns
    assert corpus("a").fingerprint == first
    assert file.parent.stat().st_mtime_ns == folder_written

    status = os.stat("a")
    with open("a", "r+b") as stream:
        stream.seek(size // 2)
        stream.write(b"b")
    os.utime("a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert corpus("a").fingerprint != first


def test_same_bytes_read_another_way_are_tokenised_again(corpus):
    for name in ("a.jsonl", "a.txt"):
        Path(name).write_text('{"text": "aaaa", "title": "bbbb"}\n' * 100)
    readings = [corpus("a.jsonl"), corpus("a.jsonl", text_key="title"), corpus("a.txt", format="text")]
    assert [chr(data.training(0)[0].max()) for data in readings[:2]] == ["a", "b"]
    assert len({data.fingerprint for data in readings}) == 3


@pytest.mark.parametrize("keep", [0, 20, 500])
def test_truncated_cache_is_rebuilt(corpus, prose, keep):
    Path("a").write_text(prose(500))
    corpus("a")
    (file,) = cached("tokens")
    whole = file.read_bytes()
    os.truncate(file, keep)
    corpus("a")
    assert file.read_bytes() == whole


def zero_a_block(file, at):
    with open(file, "r+b") as stream:
        stream.seek(at)
        stream.write(bytes(8))


@pytest.mark.parametrize(("suffix", "at"), [("tokens", 20_000), ("tokens", 30), ("checksums", 40)])
def test_a_cache_with_a_zeroed_block_is_repaired_at_the_start(corpus, prose, suffix, at):
    Path("a").write_text(prose(5000))
    first, (file,) = corpus("a").fingerprint, cached("tokens")
    whole = file.read_bytes()
    zero_a_block(cached(suffix)[0], at)
    data = corpus("a", length=16)
    assert (data.fingerprint, file.read_bytes()) == (first, whole)
    assert all(len(data.training(0)[index]) == 17 for index in range(len(whole) // 17))


def test_a_zeroed_block_in_a_large_cache_stops_the_read_and_the_next_start_repairs_it(corpus, monkeypatch):
    monkeypatch.setattr("moe_plugin_recipes.data.cache.HASHED_BYTES", 0)
    Path("a").write_text("a" * 100_000)
    corpus("a")
    zero_a_block(cached("tokens")[0], 50_000)
    with pytest.raises(StorageError, match="is damaged near token"):
        list(map(corpus("a", length=999).training(0).__getitem__, range(98)))
    repaired = corpus("a", length=999).training(0)
    assert all((repaired[index] == ord("a")).all() for index in range(98))


def test_an_entry_of_the_first_release_is_checked_and_kept(corpus):
    Path("a").write_text("a" * 1000)
    corpus("a")
    (file,) = cached("tokens")
    assert file.name == "30d9a94fcc4fadfffbb5004d6ce315e1.tokens"
    cached("checksums")[0].unlink()
    written = file.stat().st_mtime_ns
    assert corpus("a").training(0)[0].tolist() == [ord("a")] * 17
    assert file.stat().st_mtime_ns == written


def test_run_outlives_its_cache(corpus):
    Path("a").write_text("a" * 1000)
    data = corpus("a")
    shutil.rmtree(".cache")
    assert data.training(0)[0].tolist() == [ord("a")] * 17


def test_ranks_starting_after_a_kill_tokenise_once_and_agree(corpus, slow_file):
    with start(slow_file) as killed:
        wait_until_writing(killed)
        killed.kill()
    assert cached("partial") and not cached("tokens")

    outputs = [rank.communicate() for rank in [start(slow_file) for _ in range(3)]]
    assert [out.strip() for out, _ in outputs] == [corpus(slow_file, cache_dir="fresh").fingerprint] * 3
    assert sum("Tokenising" in err for _, err in outputs) == 1
    assert not cached("partial")


def test_file_that_changes_while_it_is_read_is_refused(slow_file):
    with start(slow_file) as rank:
        wait_until_writing(rank)
        with open(slow_file, "a") as stream:
            stream.write('{"text": "late"}\n')
        assert "changed while it was being tokenised" in rank.communicate()[1]
    assert not cached("tokens")


def test_write_that_runs_out_of_room_names_the_cache_and_leaves_nothing():
    Path("a").write_text("a" * 3_000_000)
    rank = start("a", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)))
    said = rank.communicate()[1].splitlines()[-1]
    assert "data.cache_dir=" in said and "cannot write the token cache" in said
    assert not cached("tokens") and not cached("partial")


def test_unusable_cache_folder_is_refused(refused, prose):
    Path("a").write_text(prose(100))
    assert refused("a", cache_dir="a/cache").startswith("data.cache_dir='a/cache': cannot write")


def test_memory_does_not_grow_with_a_file_of_one_line(corpus):
    def peak(megabytes):
        Path("a").write_text("some words " * (megabytes * 2**20 // 11))
        tracemalloc.start()
        try:
            corpus("a")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 1.2 * peak(4)
