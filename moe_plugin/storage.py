"""A folder that all ranks write together. It appears whole or not at all, and later damage to it is found."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from moe_plugin.atomic import sync
from moe_plugin.errors import StorageError
from moe_plugin.groups import failing_together, gathered_objects, group_rank, group_size, world_group
from moe_plugin.notices import logger

CHECKSUMS = "checksums.json"  # file name → SHA-256


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Collective. A write to `folder` that fails on one rank stops all of them, with the system's reason."""
    with failing_together(StorageError):
        try:
            yield
        except (OSError, RuntimeError) as error:
            if isinstance(error, StorageError) or (cause := os_error_behind(error)) is None:
                raise
            raise StorageError(
                f"Checkpoint {str(folder)!r} cannot be written: {cause.strerror or cause}. {_advice(cause)}"
            ) from error


def _advice(error: OSError) -> str:
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
        return "Its folder was moved or deleted while the run went on; put that back, and resume."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Earlier checkpoints are untouched; free some space, and resume."
    return "Earlier checkpoints are untouched; mend the folder's permissions or its file system, and resume."


def os_error_behind(error: BaseException | None) -> OSError | None:
    """PyTorch's writer hides a failed write behind the error of its own clean-up."""
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


@contextlib.contextmanager
def staged(folder: Path, before_publish: Callable[[], None] | None = None) -> Iterator[Path]:
    """Collective. An empty draft to fill under `writing`, which reaches the disk before it becomes `folder`.

    Rank 0 calls `before_publish` just before that. A `StorageError` from it stops the save on every rank.
    """
    draft, leads = folder.with_name(f".{folder.name}.partial"), group_rank(world_group()) == 0
    try:
        with writing(folder):
            if leads:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir(parents=True)
        yield draft
        with writing(folder):
            mine = {file.name: _sealed(file) for file in draft.iterdir() if _writer(file) == group_rank(world_group())}
        checksums = {name: digest for part in gathered_objects(mine, world_group()) for name, digest in part.items()}
        with writing(folder):
            if leads:
                if unseen := [name for name in checksums if not (draft / name).exists()]:
                    raise OSError(f"rank 0 cannot see {unseen[0]}, so the ranks do not share this folder")
                (draft / CHECKSUMS).write_text(json.dumps(checksums, indent=1, sort_keys=True), encoding="utf-8")
                sync(draft / CHECKSUMS, draft)
                if before_publish is not None:
                    before_publish()
                _publish(draft, folder)
    except StorageError:
        if leads:  # Every rank has stopped writing, and the draft may be what fills the disk.
            shutil.rmtree(draft, ignore_errors=True)
        raise


def remove(folder: Path) -> None:
    """Remove an old checkpoint, or only the link to one. A failure is no reason to end a run, and so only warns."""
    # Renamed first, so that a kill cannot leave half a checkpoint under a whole one's name.
    doomed = folder.with_name(f".{folder.name}.removed")
    try:
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(folder.rename(doomed))
    except OSError as error:  # As on NFS, while another job reads it.
        left = doomed if os.path.lexists(doomed) else folder
        logger.warning("The old checkpoint %r cannot be removed: %s. Delete it yourself.", str(left), error.strerror)


def latest(folder: Path) -> Path:
    """`folder` or, if a save was killed in the instant of replacing it, the one that it was to replace."""
    return _replaced(folder) if not folder.exists() and _replaced(folder).exists() else folder


def damage(folder: Path) -> str | None:
    """Collective. What is wrong with `folder`, if anything. The ranks share the reading."""
    group = world_group()
    with failing_together(StorageError):
        try:
            fault = _damage(folder, group_rank(group), group_size(group))
        except OSError as error:  # This may pass, and so is no reason to give up the steps since an earlier one.
            raise StorageError(
                f"Checkpoint {str(folder)!r} cannot be read: {error}. Mend that, or move it away to use an earlier one."
            ) from error
    return next(filter(None, gathered_objects(fault, group)), None)


def _writer(file: Path) -> int:
    """The rank that wrote `file`, and still has it in memory. PyTorch names each shard after its rank."""
    shard = re.match(r"__(\d+)_", file.name)
    return int(shard[1]) if shard else 0


def _sealed(file: Path) -> str:
    sync(file)
    return _digest(file)


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@functools.lru_cache(maxsize=1024)
def _remembered_digest(file: Path, inode: int, changed: int) -> str:
    """A run checks a checkpoint to choose it, and again to load it."""
    return _digest(file)


def _replaced(folder: Path) -> Path:
    # With the suffix last, so that Lightning's ckpt_path="last" finds it.
    return folder.with_name(f".{folder.stem}.replaced{folder.suffix}")


def _publish(draft: Path, folder: Path) -> None:
    replaced = _replaced(folder)
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    draft.rename(folder)
    sync(folder.parent)  # Before any older checkpoint goes.
    shutil.rmtree(replaced, ignore_errors=True)


def _damage(folder: Path, rank: int, ranks: int) -> str | None:
    try:
        checksums = sorted(json.loads((folder / CHECKSUMS).read_bytes()).items())
    except (FileNotFoundError, NotADirectoryError):
        return f"{CHECKSUMS} is missing"
    except (ValueError, AttributeError):
        return f"{CHECKSUMS} is cut short or garbled"
    for name, digest in checksums[rank::ranks]:
        if not (file := folder / name).is_file():
            return f"{name} is missing"
        status = file.stat()
        if _remembered_digest(file, status.st_ino, status.st_ctime_ns) != digest:
            return f"{name} does not match its checksum"
    return None
