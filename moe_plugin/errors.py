"""The one error type for settings and inputs that cannot be honoured."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A setting or input that cannot be honoured. The message is one line: the key, the value and the fix."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or lists them all."""
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(names)}."
