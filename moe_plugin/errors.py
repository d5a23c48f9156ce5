"""Errors whose message is one line that a user can act on."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A setting or input that cannot be honoured. The message is one line: the key, the value and the fix."""


class StorageError(OSError):
    """A file of a run cannot be written or read, as on a full disk."""


class RankError(RuntimeError):
    """Another rank has failed or died. The message names it, and gives its cause."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or lists them all."""
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(names)}."
