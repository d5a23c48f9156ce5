"""A conversion's JSON files, and the folder that it fills."""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moe_plugin import ConfigError
from moe_plugin.atomic import sync

_MOVING = "moving.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{str(path)!r} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{str(path)!r} is not UTF-8; save it in that encoding.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{str(path)!r} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{str(path)!r} holds no JSON object; fetch it again.")
    return values


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def new_folder(target: Path, last: str) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `target` only if the block ends well.

    An empty `target` may be a mount point or someone's working directory, so it is kept, and the files move into it.
    The one named `last`, by which readers know the folder, then moves last.
    """
    try:
        exists = os.path.lexists(target)
        # The same name in each attempt, so that the next one finds what a killed one left.
        name = f".convert-{zlib.crc32(os.fsencode(target.name)):08x}.partial"
        for leftover in (*target.glob(".convert-*.partial"), *target.parent.glob(name)):
            with _claimed(leftover, target):
                _undo_move(leftover, target)
        if exists and (found := next(target.iterdir(), None)):
            raise ConfigError(f"{str(target)!r} holds {found.name!r}, and is left alone; give a new or empty folder.")
        with _claimed(hidden := (target if exists else target.parent) / name, target):
            (draft := hidden / "draft").mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                file.chmod(draft.stat().st_mode & 0o666)  # safetensors writes files that only their owner can read.
                sync(file)
            if not exists:
                draft.rename(target)  # This fails if another process has put files there since.
            elif len(os.listdir(target)) > 1:
                raise ConfigError(f"{str(target)!r} has been filled by another process; give a new or empty folder.")
            else:
                names = sorted(os.listdir(draft), key=lambda entry: entry == last)
                write_json(hidden / _MOVING, {"names": names})
                try:
                    for entry in names:
                        (draft / entry).rename(target / entry)
                finally:
                    _undo_move(hidden, target)
    except OSError as error:
        raise ConfigError(f"{str(target)!r} cannot be written: {error.strerror or error}. Choose another.") from None


@contextlib.contextmanager
def _claimed(hidden: Path, target: Path) -> Iterator[None]:
    """Locks `hidden`, and removes it afterwards. The system releases the lock however this process ends."""
    hidden.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(hidden / "lock").acquire(blocking=False)
    except Timeout:
        raise ConfigError(f"{str(target)!r} is being written by another conversion; wait, or choose another.") from None
    try:
        with held:
            try:
                yield
            finally:
                shutil.rmtree(hidden / "draft", ignore_errors=True)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)  # NFS cannot remove a folder while its lock file is open.


def _undo_move(hidden: Path, target: Path) -> None:
    """If only some of the draft's files have reached `target`, take those back."""
    draft, record = hidden / "draft", hidden / _MOVING
    if record.is_file() and record.stat().st_size and draft.is_dir() and (left := os.listdir(draft)):
        for entry in target.iterdir():
            if entry.name in read_json(record)["names"] and entry.name not in left:
                entry.rename(draft / entry.name)
