"""A conversion's JSON files, and the folder that it fills."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin.atomic import sync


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
        if exists and (found := next(target.iterdir(), None)):
            raise ConfigError(f"{str(target)!r} holds {found.name!r}, and is left alone; give a new or empty folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".convert-", target if exists else target.parent) as hidden:
            draft = Path(hidden) / "draft"  # A temporary folder itself is readable by its owner alone.
            draft.mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                file.chmod(draft.stat().st_mode & 0o666)  # So are the files that safetensors writes.
                sync(file)
            if not exists:
                draft.rename(target)  # This fails if another process has put files there since.
            elif len(os.listdir(target)) > 1:
                raise ConfigError(f"{str(target)!r} has been filled by another process; give a new or empty folder.")
            else:
                for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == last):
                    entry.rename(target / entry.name)
    except OSError as error:
        raise ConfigError(f"{str(target)!r} cannot be written: {error.strerror or error}. Choose another.") from None
