"""One entry of the token cache: a `.tokens` file with the ids, and a `.checksums` file with a CRC of each block.

Each entry is `tokens-v1/<key>.tokens`, little-endian:

    offset  bytes  content
    0       8      MOETOKEN
    8       4      the format's version, 1
    12      4      bytes for each id: 1, 2 or 4
    16      8      the number of ids
    24      32     the SHA-256 of the ids
    56             the ids, unsigned

`<key>.checksums` has that SHA-256, the number of documents in 8 bytes, and a CRC-32 of each 16 KiB of ids.
"""

import contextlib
import hashlib
import os
import struct
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from moe_plugin.errors import StorageError

VERSION = 1  # Raise it whenever the same text would give other ids.
_MAGIC = b"MOETOKEN"
_HEADER = struct.Struct("<8sIIQ32s")  # Magic, version, bytes an id, number of ids, SHA-256 of the ids.
_CHECKSUMS_HEADER = struct.Struct("<32sQ")  # The same SHA-256, and the number of documents or 0.
_CRC = struct.Struct("<I")
_BLOCK = 2**14  # Bytes of ids under one CRC: about one sequence, since whole blocks are read.


class CachedTokens:
    """A complete entry. It is read without a memory map, so that a long run's resident memory stays flat.

    Raises:
        ValueError: If the headers or the sizes of its two files are wrong.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._ids, self._checksums = self._hold_open(file), self._hold_open(checksum_file(file))
        self._width, self._count, digest = _read_header(self._ids)
        header = os.pread(self._checksums, _CHECKSUMS_HEADER.size, 0).ljust(_CHECKSUMS_HEADER.size, b"\0")
        covered, documents = _CHECKSUMS_HEADER.unpack(header)
        self._blocks = -(-self._count * self._width // _BLOCK)
        if (covered, os.fstat(self._checksums).st_size) != (digest, len(header) + self._blocks * _CRC.size):
            raise ValueError("the checksums are damaged")
        self.digest: str = digest.hex()
        self.documents: int | None = documents or None

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return CachedTokens, (self._file,)

    def __len__(self) -> int:
        return self._count

    def is_intact(self) -> bool:
        return all(self._read_block(block) is not None for block in range(self._blocks))

    def read(self, start: int, count: int) -> np.ndarray:
        first, offset = divmod(start * self._width, _BLOCK)
        blocks = []
        for block in range(first, -(-(start + count) * self._width // _BLOCK)):
            if (data := self._read_block(block)) is None:
                with contextlib.suppress(OSError):  # Without its checksums, the next start checks the whole entry.
                    checksum_file(self._file).unlink()
                raise StorageError(
                    f"The token cache {str(self._file)!r} is damaged near token {start:,}. Run the same command "
                    "again, which repairs it if data.cache_dir is writable."
                )
            blocks.append(data)
        return np.frombuffer(b"".join(blocks), f"<u{self._width}", count, offset).astype(np.int64)

    def _read_block(self, block: int) -> bytes | None:
        """None if it is damaged."""
        data = os.pread(self._ids, _BLOCK, _HEADER.size + block * _BLOCK)
        stored = os.pread(self._checksums, _CRC.size, _CHECKSUMS_HEADER.size + block * _CRC.size)
        return data if _CRC.pack(zlib.crc32(data)) == stored and data else None

    def _hold_open(self, file: Path) -> int:
        """So that clearing the cache does not stop a run."""
        descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor


def checksum_file(tokens: Path) -> Path:
    return tokens.with_suffix(".checksums")


def write_tokens(file: Path, batches: Iterable[np.ndarray], width: int) -> None:
    digest, count = hashlib.sha256(), 0
    with file.open("wb") as stream:
        stream.seek(_HEADER.size)
        for batch in batches:
            data = batch.astype(f"<u{width}").tobytes()
            stream.write(data)
            digest.update(data)
            count += len(batch)
        stream.seek(0)
        stream.write(_HEADER.pack(_MAGIC, VERSION, width, count, digest.digest()))


def write_checksums(tokens: Path, file: Path, documents: int) -> None:
    """Raises ValueError if the ids do not have the SHA-256 in their header."""
    with tokens.open("rb") as ids, file.open("wb") as stream:
        expected, digest = _read_header(ids.fileno())[2], hashlib.sha256()
        ids.seek(_HEADER.size)
        stream.write(_CHECKSUMS_HEADER.pack(expected, documents))
        while block := ids.read(_BLOCK):
            digest.update(block)
            stream.write(_CRC.pack(zlib.crc32(block)))
    if digest.digest() != expected:
        raise ValueError("the ids are damaged")


def _read_header(descriptor: int) -> tuple[int, int, bytes]:
    """Bytes an id, the number of ids, and their SHA-256."""
    header = os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
    magic, version, width, count, digest = _HEADER.unpack(header)
    if (magic, version, os.fstat(descriptor).st_size) != (_MAGIC, VERSION, _HEADER.size + count * width):
        raise ValueError("the header is damaged")
    return width, count, digest
