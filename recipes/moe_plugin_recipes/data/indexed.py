"""Megatron's .bin/.idx data, read in place by Megatron's own reader."""

import hashlib
import itertools
import struct
import warnings
from bisect import bisect_right
from pathlib import Path
from typing import Any

import numpy as np

from moe_plugin_recipes.data.sources import Source

# Every rank inspects every shard at every start, so a source with more tokens than this is sampled.
SCANNED_TOKENS = 2**26
_PROBES = 32
_PROBE = 2**13


class IndexedTokens:
    """The source's shards, end to end."""

    def __init__(self, source: Source, vocab_size: int) -> None:
        self._shards = [_Shard(source, file, vocab_size) for file in source.shards]
        self._starts = [0, *itertools.accumulate(shard.count for shard in self._shards)]
        digests = [shard.inspect(whole=len(self) <= SCANNED_TOKENS) for shard in self._shards]
        self.digest = hashlib.sha256("".join(digests).encode()).hexdigest()

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        parts = []
        stop = start + count
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[index + 1])
            parts.append(self._shards[index].read(start - self._starts[index], end - start))
            start = end
        return np.concatenate(parts, dtype=np.int64)


class _Shard:
    def __init__(self, source: Source, file: Path, vocab_size: int) -> None:
        self._source, self._file, self._vocab_size = source, file.absolute(), vocab_size
        index = file.with_suffix(".idx")
        try:
            file.open("rb").close()  # Megatron's reader would retry a forbidden file for over a minute.
            self._reader, self._dtype, self._size = _open_dataset(self._file)
        except OSError as error:
            raise source.refusal(f"cannot read {error.filename} ({error.strerror}). Check its permissions.") from error
        except (AssertionError, IndexError, OverflowError, ValueError, struct.error) as error:
            raise source.refusal(f"{index} is damaged or is not a Megatron index. Copy or build it again.") from error
        if self._dtype.kind not in "iu":
            raise source.refusal(f"{file} holds {self._dtype} values. Use a data set of integer token ids.")
        self.count = self._size // self._dtype.itemsize
        self._check_size()

    def read(self, start: int, count: int) -> np.ndarray:
        self._check_size()  # Past the end of a file that has shrunk, Megatron's reader returns uninitialised memory.
        ids = self._reader.read(dtype=self._dtype.type, count=count, offset=start * self._dtype.itemsize)
        if (lowest := int(ids.min())) < 0:
            raise self._source.refusal(f"{self._file} holds the negative id {lowest}. Build it again.")
        if (highest := int(ids.max())) >= self._vocab_size:
            reason = f"{self._file} holds the id {highest}, beyond a vocabulary of {self._vocab_size}."
            fix = "Set data.tokenizer to the tokenizer that made it, or data.vocab_size to that tokenizer's size."
            raise self._source.refusal(f"{reason} {fix}")
        return ids

    def inspect(self, whole: bool) -> str:
        """Checks all the ids, or an even sample of them, and returns their digest."""
        if whole or self.count <= _PROBES * _PROBE:
            starts = list(range(0, self.count, _PROBE))
        else:
            starts = [probe * (self.count - _PROBE) // (_PROBES - 1) for probe in range(_PROBES)]
        digest = hashlib.sha256(f"{self.count} {self._dtype.name}".encode())
        for start in starts:
            digest.update(self.read(start, min(_PROBE, self.count - start)).tobytes())
        return digest.hexdigest()

    def _check_size(self) -> None:
        if (size := self._file.stat().st_size) != self._size:
            reason = f"{self._file} has {size:,} bytes where its .idx describes {self._size:,}."
            raise self._source.refusal(f"{reason} It is truncated or belongs to another index; copy both again.")


def _open_dataset(file: Path) -> tuple[Any, np.dtype, int]:
    """Megatron's reader for the .bin file, the type of its ids, and the size in bytes that the index expects.

    Megatron writes sequences back to back, so the index has nothing more to tell. Dropping it, and reading without
    a memory map, leaves no descriptor open: a blend may have thousands of shards.
    """
    with warnings.catch_warnings(action="ignore"):  # About optional GPU libraries, which reading does not need.
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    class Dataset(IndexedDataset):
        def __del__(self) -> None:
            """Megatron's prints a traceback when the index could not be read."""

    dataset = Dataset(str(file.with_suffix("")), mmap=False)
    index, dtype = dataset.index, np.dtype(dataset.index.dtype)
    size = int(index.sequence_pointers[-1]) + int(index.sequence_lengths[-1]) * dtype.itemsize if len(index) else 0
    return dataset.bin_reader, dtype, size
