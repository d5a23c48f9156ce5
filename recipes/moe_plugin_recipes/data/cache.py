"""Tokenised text on disk: one file for each source, a header and then the ids."""

import hashlib
import json
import logging
import os
import struct
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from moe_plugin.atomic import remove_drafts, replacing
from moe_plugin_recipes.data.config import DataConfig, refusal
from moe_plugin_recipes.data.sources import Source
from moe_plugin_recipes.data.text import layout, read_pieces
from moe_plugin_recipes.data.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

VERSION = 1  # Raise it whenever the same text would give another file.
HASHED_BYTES = 2**26  # Up to this size, every rank can afford to read a source at every start.
_MAGIC = b"MOETOKEN"
_HEADER = struct.Struct("<8sIIQ32s")  # Magic, version, bytes an id, number of ids, SHA-256 of the ids.
_BATCH = 2**20  # Characters handed to the tokenizer's threads at once.


class CachedTokens:
    """A complete cache file. It is read without a memory map, so that a long run's resident memory stays flat."""

    def __init__(self, file: Path) -> None:
        self._file = file
        # Held open, so that clearing the cache does not stop a run.
        self._descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        header = os.pread(self._descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        magic, version, self._width, self._count, digest = _HEADER.unpack(header)
        size = os.fstat(self._descriptor).st_size
        if (magic, version, size) != (_MAGIC, VERSION, _HEADER.size + self._count * self._width):
            raise ValueError(f"{file} is damaged")
        self.digest: str = digest.hex()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return CachedTokens, (self._file,)

    def __len__(self) -> int:
        return self._count

    def read(self, start: int, count: int) -> np.ndarray:
        data = os.pread(self._descriptor, count * self._width, _HEADER.size + start * self._width)
        return np.frombuffer(data, f"<u{self._width}", count).astype(np.int64)


def cache_folder(config: DataConfig) -> Path:
    return Path(config.cache_root, f"tokens-v{VERSION}").absolute()


def tokenise(source: Source, tokenizer: Tokenizer, config: DataConfig) -> CachedTokens:
    """The source's tokens. Of all the processes that ask at once, one writes them and the others wait."""
    key = _key(source, tokenizer, config.text_key)
    file = cache_folder(config) / f"{key}.tokens"
    try:
        if (tokens := _open(file)) is not None:  # Before any write, so that a filled cache may be read-only.
            return tokens
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(file.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=10)
        except Timeout:
            _log.warning("Waiting for another process to tokenise %s.", source)
            held = lock.acquire(poll_interval=1)
        with held:
            if _open(file) is None:
                _build(file, source, tokenizer, config.text_key)
            return CachedTokens(file)
    except OSError as error:
        reason = f"cannot write the token cache ({error}). Set it to a writable folder with free space."
        raise refusal("cache_dir", config.cache_root, reason) from error


def _open(file: Path) -> CachedTokens | None:
    try:
        return CachedTokens(file)
    except (FileNotFoundError, ValueError):
        return None


def _key(source: Source, tokenizer: Tokenizer, text_key: str) -> str:
    key = hashlib.sha256(json.dumps([tokenizer.identity, text_key]).encode())
    try:
        small = sum(file.stat().st_size for file in source.texts) <= HASHED_BYTES
        for file in source.texts:
            if small:
                with file.open("rb") as stream:
                    state: list[object] = [hashlib.file_digest(stream, "sha256").hexdigest()]
            else:
                # Unlike the modification time, the change time cannot be set back by `cp -p` or rsync.
                status = file.stat()
                state = [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            key.update(json.dumps([layout(file), state]).encode())
    except OSError as error:
        raise source.refusal(f"cannot read {error.filename} ({error.strerror}). Check its permissions.") from error
    return key.hexdigest()[:32]


def _build(file: Path, source: Source, tokenizer: Tokenizer, text_key: str) -> None:
    # Some cluster file systems lock only within a node. Each node then writes its own copy of the same bytes.
    remove_drafts(file, this_host_only=True)  # Of killed runs, which may have filled the disk.
    size = sum(text.stat().st_size for text in source.texts)
    # Never replace a finished file: on NFS that breaks the descriptors of its readers.
    with replacing(file, unless=lambda: _open(file) is not None) as partial:
        with tqdm(total=size, desc="Tokenising", unit="B", unit_scale=True, leave=False, disable=size < 2**20) as bar:
            batches = _encode(read_pieces(source, text_key, bar.update), tokenizer)
            _write(partial, batches, np.min_scalar_type(tokenizer.vocab_size - 1).itemsize)
        if _key(source, tokenizer, text_key) != file.stem:
            raise source.refusal("changed while it was being tokenised. Start again once it is complete.")
    remove_drafts(file)


def _write(file: Path, batches: Iterable[np.ndarray], width: int) -> None:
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


def _encode(pieces: Iterable[str | None], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    end = np.array(tokenizer.end_of_document, np.uint32)
    for batch in _batches(pieces):
        encoded = iter(tokenizer.encode([piece for piece in batch if piece is not None]))
        yield np.concatenate([end if piece is None else next(encoded) for piece in batch])


def _batches(pieces: Iterable[str | None]) -> Iterator[list[str | None]]:
    batch: list[str | None] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += 16 if piece is None else len(piece)  # Tiny documents cost more memory than their text.
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
