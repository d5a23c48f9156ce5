"""Data that is already tokenised, read in place: Megatron's .bin/.idx pairs, and plain arrays such as Olmo's."""

import hashlib
import itertools
import struct
import warnings
from abc import ABC, abstractmethod
from bisect import bisect_right
from pathlib import Path

import numpy as np

from moe_plugin_recipes.data.sources import Source

# Every rank inspects every shard at every start, so a source with more tokens than this is sampled.
SCANNED_TOKENS = 2**26
_PROBES = 32
_PROBE = 2**13


class IndexedTokens:
    """The source's shards, end to end."""

    def __init__(self, source: Source, vocab_size: int) -> None:
        self._shards = [
            (_MegatronShard if source.layout(file).format == "megatron" else _ArrayShard)(source, file, vocab_size)
            for file in source.shards
        ]
        counts = [shard.documents for shard in self._shards]
        self.documents = sum(counts) if all(counts) else None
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


class _Shard(ABC):
    """One file of ids. It holds no descriptor open, since a blend may have thousands of them."""

    count: int
    documents = 0  # if the format records them
    _dtype: np.dtype
    _size: int  # of the file, in bytes

    def __init__(self, source: Source, file: Path, vocab_size: int) -> None:
        self._source, self._file, self._vocab_size = source, file.absolute(), vocab_size
        source.refuse_pointer(file)  # This also finds a forbidden file, which Megatron would retry for over a minute.
        self._open()
        if self._dtype.kind not in "iu":
            raise source.refusal(f"{file} holds {self._dtype} values. Use a data set of integer token ids.")
        self._check_size()

    @abstractmethod
    def _open(self) -> None:
        """Sets `count`, `_dtype` and `_size`."""

    @abstractmethod
    def _read(self, start: int, count: int) -> np.ndarray: ...

    @abstractmethod
    def _describe_wrong_size(self) -> str: ...

    def read(self, start: int, count: int) -> np.ndarray:
        self._check_size()  # Past the end of a file that has shrunk, Megatron's reader returns uninitialised memory.
        ids = self._read(start, count)
        if (lowest := int(ids.min())) < 0:
            raise self._source.refusal(f"{self._file} holds the negative id {lowest}. Build it again.")
        if (highest := int(ids.max())) >= self._vocab_size:
            reason = f"{self._file} holds the id {highest}, beyond a vocabulary of {self._vocab_size}."
            fix = "Set data.tokenizer to the tokenizer that made it, or data.vocab_size to that tokenizer's size."
            raise self._source.refusal(f"{reason} {fix} It was read as {self._dtype.name}.")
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
            raise self._source.refusal(f"{self._file} has {size:,} bytes {self._describe_wrong_size()}")


class _MegatronShard(_Shard):
    def _open(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # About optional GPU libraries, which reading does not need.
            from moe_plugin.megatron.compat.datasets import open_indexed

        index = self._file.with_suffix(".idx")
        self._source.refuse_pointer(index)
        try:
            self._reader, self._dtype, self._size, self.documents = open_indexed(self._file.with_suffix(""))
        except (AssertionError, IndexError, OverflowError, ValueError, struct.error) as error:
            reason = f"{index} is damaged or is not a Megatron index. Copy or build it again."
            raise self._source.refusal(reason) from error
        self.count = self._size // self._dtype.itemsize

    def _read(self, start: int, count: int) -> np.ndarray:
        return self._reader.read(dtype=self._dtype.type, count=count, offset=start * self._dtype.itemsize)

    def _describe_wrong_size(self) -> str:
        return f"where its .idx describes {self._size:,}. It is truncated or belongs to another index; copy both again."


class _ArrayShard(_Shard):
    """A NumPy file, or bare little-endian ids. Olmo's files are bare although they are named .npy."""

    def _open(self) -> None:
        with self._file.open("rb") as stream:
            has_header = stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        if has_header:
            self._open_numpy()
            return
        named = self._source.layout(self._file).format
        # Olmo writes the narrowest type that holds the vocabulary.
        narrowest = "uint16" if self._vocab_size <= 2**16 else "uint32"
        self._dtype, self._offset = np.dtype(narrowest if named == "array" else named).newbyteorder("<"), 0
        self.count = self._file.stat().st_size // self._dtype.itemsize
        self._size = self.count * self._dtype.itemsize
        # The opposite mistake gives ids beyond the vocabulary, which `read` refuses.
        if self._dtype.itemsize == 2 and self.count >= 16:
            upper_halves = self._read(0, min(self.count, _PROBE))[1::2]
            if named == "array" and upper_halves.max() <= 3:
                raise self._source.refusal(
                    f"{self._file} looks like uint32, but a vocabulary of {self._vocab_size} implies uint16. Set "
                    "data.tokenizer to the tokenizer that made it, or data.format to its type."
                )

    def _open_numpy(self) -> None:
        try:
            array = np.load(self._file, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            reason = f"{self._file} is a damaged NumPy file, or holds Python objects ({error})."
            raise self._source.refusal(f"{reason} Copy it again, or save it as integer token ids.") from error
        if not array.flags.c_contiguous:
            raise self._source.refusal(f"{self._file} is stored column by column. Save it in C order.")
        self._dtype, self._offset, self.count = array.dtype, array.offset, array.size
        self._size = array.offset + array.nbytes

    def _read(self, start: int, count: int) -> np.ndarray:
        return np.fromfile(self._file, self._dtype, count, offset=self._offset + start * self._dtype.itemsize)

    def _describe_wrong_size(self) -> str:
        return (
            f"where {self.count:,} ids of {self._dtype.name} take {self._size:,}. It is truncated, or of another "
            "type; copy it again, or set data.format."
        )
