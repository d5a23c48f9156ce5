"""Tokenises each source once, into a folder that all ranks and runs share."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from moe_plugin.atomic import remove_drafts, replacing
from moe_plugin_recipes.data.config import DataConfig, refusal
from moe_plugin_recipes.data.sources import Source
from moe_plugin_recipes.data.text import check_files, read_pieces
from moe_plugin_recipes.data.token_file import VERSION, CachedTokens, checksum_file, write_checksums, write_tokens
from moe_plugin_recipes.data.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

HASHED_BYTES = 2**26  # Up to this size, every rank can afford to read a source at every start.
_BATCH = 2**20  # Characters handed to the tokenizer's threads at once.


def cache_folder(config: DataConfig) -> Path:
    return Path(config.cache_root, f"tokens-v{VERSION}").absolute()


def tokenise(source: Source, tokenizer: Tokenizer, config: DataConfig) -> CachedTokens:
    """The source's tokens. Of all the processes that ask at once, one writes them and the others wait."""
    key = _key(source, tokenizer, config.text_key)
    file = cache_folder(config) / f"{key}.tokens"
    try:
        if (tokens := _open(file)) is not None:  # Before any write, so that a filled cache may be read-only.
            return tokens
        check_files(source, config.text_key)
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(file.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=10)
        except Timeout:
            _log.warning("Waiting for another process to tokenise %s.", source)
            held = lock.acquire(poll_interval=1)
        with held:
            tokens = _open(file)
            return _build(file, source, tokenizer, config.text_key) if tokens is None else tokens
    except OSError as error:
        with contextlib.suppress(OSError):  # Another node may have finished first, and removed this one's draft.
            if (tokens := _open(file)) is not None:
                return tokens
        reason = f"cannot write the token cache ({error}). Set it to a writable folder with free space."
        raise refusal("cache_dir", config.cache_root, reason) from error


def _open(file: Path) -> CachedTokens | None:
    try:
        tokens = CachedTokens(file)
        # A larger entry is checked only as it is read.
        return tokens if file.stat().st_size > HASHED_BYTES or tokens.is_intact() else None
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
            compression, kind = source.layout(file)
            # The two formats of release 0.1 keep their keys. Text that `data.format` vouches for was not checked.
            reading = kind == "jsonl" if kind == "jsonl" or (kind, source.format) == ("text", "auto") else kind
            key.update(json.dumps([[compression, reading], state]).encode())
    except OSError as error:
        raise source.refusal(f"cannot read {error.filename} ({error.strerror}). Check its permissions.") from error
    return key.hexdigest()[:32]


def _build(file: Path, source: Source, tokenizer: Tokenizer, text_key: str) -> CachedTokens:
    # Some cluster file systems lock only within a node. Each node then writes its own copy of the same bytes.
    remove_drafts(file, this_host_only=True)  # Those of killed runs may have filled the disk.
    if file.exists() and not _add_checksums(file, documents=0):  # Entries of release 0.1 have none yet.
        _log.warning("The token cache %s is damaged, so %s is tokenised again.", file, source)
        file.unlink(missing_ok=True)
    if not file.exists() and not _add_checksums(file, _tokenise_into(file, source, tokenizer, text_key)):
        raise OSError(f"{file} does not read back as it was written")
    remove_drafts(file)
    remove_drafts(checksum_file(file))
    return CachedTokens(file)


def _tokenise_into(file: Path, source: Source, tokenizer: Tokenizer, text_key: str) -> int:
    """Returns the number of documents."""
    size, documents = sum(text.stat().st_size for text in source.texts), 0

    def counted(pieces: Iterable[str | None]) -> Iterator[str | None]:
        nonlocal documents
        for piece in pieces:
            documents += piece is None
            yield piece

    # Never replace a finished file: on NFS that breaks the descriptors of its readers.
    with replacing(file, unless=file.exists) as partial:
        with tqdm(total=size, desc="Tokenising", unit="B", unit_scale=True, leave=False, disable=size < 2**20) as bar:
            batches = _encode(counted(read_pieces(source, text_key, bar.update)), tokenizer)
            write_tokens(partial, batches, np.min_scalar_type(tokenizer.vocab_size - 1).itemsize)
        if _key(source, tokenizer, text_key) != file.stem:
            raise source.refusal("changed while it was being tokenised. Start again once it is complete.")
    return documents


def _add_checksums(file: Path, documents: int) -> bool:
    """Returns False, and adds none, unless the ids still have the SHA-256 in their header."""
    try:
        with replacing(checksum_file(file), unless=lambda: _open(file) is not None) as partial:
            write_checksums(file, partial, documents)
    except ValueError:
        checksum_file(file).unlink(missing_ok=True)
        return False
    return True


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
