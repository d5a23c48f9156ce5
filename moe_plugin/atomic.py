"""Write a file so that readers, and a crash, see either the old contents or the new. This needs no PyTorch."""

import contextlib
import errno
import glob
import os
import socket
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, *, unless: Callable[[], object] = lambda: False) -> Iterator[Path]:
    """Yields a draft's path to write to. If the block ends well, the draft is synced and renamed to `path`.

    Several processes may write `path` at once, and the last one wins. `unless` is asked just before the rename, and
    keeps the old file if it is true. Only a killed process leaves its draft behind: see `remove_drafts`.
    """
    draft = path.with_name(f"{_draft_prefix(path)}{socket.gethostname()}.{uuid.uuid4().hex[:12]}.partial")
    try:
        yield draft
        sync(draft)  # The name must not reach the disk before the contents.
        if not unless():
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace `path` with `text` in UTF-8."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def remove_drafts(path: Path, *, this_host_only: bool = False) -> None:
    """Delete the drafts of `path` that killed processes left. The caller must know that nobody is writing them."""
    prefix = _draft_prefix(path) + (f"{socket.gethostname()}." if this_host_only else "")
    for draft in path.parent.glob(f"{glob.escape(prefix)}*.partial"):
        draft.unlink(missing_ok=True)


def sync(*paths: Path) -> None:
    """Wait until these files, or these folders' lists of names, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():  # Some mounts sync only files.
                raise
        finally:
            os.close(descriptor)


def _draft_prefix(path: Path) -> str:
    return f".{path.name[:40]}."  # Cut short, so that the draft's name stays within the limit of 255 bytes.
