"""Errors whose message is one line that a user can act on."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A setting or input that cannot be honoured. The message is one line: the key, the value and the fix.

    Attributes:
        key, value: the setting at fault and its value. `key` is None if the error is not about one setting.
        fix: the rest of the message, which says what is wrong and what to change.
    """

    def __init__(self, fix: str, key: str | None = None, value: object = ..., *, quoted: bool = True) -> None:
        """In `fix`, "<section>" stands before the name of a sibling option, for `within` to fill in."""
        self._template, self._quoted = fix, quoted
        self.fix, self.key, self.value = fix.replace("<section>", ""), key, value
        super().__init__(self.fix if key is None else f"{self.setting} {self.fix}")

    @property
    def setting(self) -> str:
        """`key=value`, as the message begins."""
        shown = repr(self.value) if self._quoted else self.value
        return str(self.key) if self.value is ... else f"{self.key}={shown}"

    @property
    def names_sibling(self) -> bool:
        """Whether the fix names an option that `within` would put into its section."""
        return "<section>" in self._template

    def within(self, section: str) -> "ConfigError":
        """The same error for options that lie in a `section`, such as "moe.", of a larger set."""
        fix = self._template.replace("<section>", f"<section>{section}")
        return ConfigError(fix, self.key and section + self.key, self.value, quoted=self._quoted)


class StorageError(OSError):
    """A file of a run cannot be written or read, as on a full disk."""


class RankError(RuntimeError):
    """Another rank has failed or died. The message names it, and gives its cause."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or lists them all."""
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(names)}."
