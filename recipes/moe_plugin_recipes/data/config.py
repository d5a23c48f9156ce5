"""The recipe's `data:` section."""

import math
import os
from dataclasses import dataclass
from typing import Any

from moe_plugin.errors import ConfigError

MAX_VOCAB_SIZE = 2**31  # Megatron stores ids as int32.
FORMATS = ("auto", "text", "jsonl", "parquet", "arrow", "uint16", "uint32")


class _DataError(ConfigError):
    """Its key is already whole, and its reason is a sentence of its own."""

    def __str__(self) -> str:
        return f"{self.setting}: {self.fix}"

    def within(self, section: str) -> ConfigError:
        return self


def refusal(key: str, value: object, reason: str) -> ConfigError:
    """The error for `data.<key>`. File names and libraries' messages may hold line breaks; the result never does."""
    return _DataError(" ".join(reason.splitlines()), f"data.{key}", value)


@dataclass(frozen=True)
class DataConfig:
    """Where the tokens come from. Construction checks the values, and `open_corpus` the files.

    Attributes:
        path: A file, a folder, a pattern or a Megatron prefix. A list makes a blend. By default Python's standard
            library.
        weights: Each path's share of the sequences, as one positive number for each. By default in proportion to its
            size.
        tokenizer: `bytes`, or a Hugging Face name or folder with a `tokenizer.json`. None of its code is run.
        text_key: The JSONL field, or the Parquet or Arrow column, that holds the text.
        vocab_size: Only for token files whose tokenizer is not at hand.
        validation_fraction: The share of each path that is held out, at least one sequence, unless there is a
            `validation_path`.
        cache_dir: Where tokenised text is kept. By default `moe-plugin` in `XDG_CACHE_HOME`, or in `~/.cache`.
        format: `text`, `jsonl`, `parquet`, `arrow`, `uint16` or `uint32`; `auto` goes by each file's name. A list has
            one for each path, and then one for each validation path.
        validation_path: Data to validate on, in the same forms as `path`. All of `path` is then trained on.
    """

    path: str | tuple[str, ...] | None = None
    weights: tuple[float, ...] | None = None
    tokenizer: str = "bytes"
    text_key: str = "text"
    vocab_size: int | None = None
    validation_fraction: float = 0.02
    cache_dir: str | None = None
    format: str | tuple[str, ...] = "auto"
    validation_path: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for key in ("path", "weights", "format", "validation_path"):
            if isinstance(getattr(self, key), list):
                object.__setattr__(self, key, tuple(getattr(self, key)))
        if self.path is not None and not (self.paths and all(map(_is_name, self.paths))):
            raise refusal("path", self.path, "give a path or a list of paths, or null for the default corpus.")
        if self.validation_path is not None and not (
            self.validation_paths and all(map(_is_name, self.validation_paths))
        ):
            fix = "give a path or a list of paths, or null to hold out a part of data.path."
            raise refusal("validation_path", self.validation_path, fix)
        if not all(isinstance(name, str) and name.lower() in FORMATS for name in _as_tuple(self.format)):
            raise refusal("format", self.format, f"is not a format that can be read. Choose from {', '.join(FORMATS)}.")
        lowered = tuple(name.lower() for name in _as_tuple(self.format))
        object.__setattr__(self, "format", lowered if isinstance(self.format, tuple) else lowered[0])
        if len(self.formats) != (count := len(self.paths + self.validation_paths)):
            fix = f"give one format, or a list of {count}: one for each data.path and then each data.validation_path."
            raise refusal("format", self.format, fix)
        if self.weights is not None:
            if not isinstance(self.weights, tuple) or len(self.weights) != len(self.paths):
                fix = f"give a list with one weight for each entry of data.path, which has {len(self.paths)}."
                raise refusal("weights", self.weights, fix)
            if not all(_is_between(weight, 0, math.inf) for weight in self.weights):
                raise refusal("weights", self.weights, "use finite numbers above 0; remove a path to leave it out.")
        if not _is_name(self.tokenizer):
            raise refusal("tokenizer", self.tokenizer, "use bytes, or a Hugging Face name or folder.")
        if self.tokenizer.lower() == "bytes":
            object.__setattr__(self, "tokenizer", "bytes")
        if not _is_name(self.text_key):
            raise refusal("text_key", self.text_key, "name the field or column that holds the text, such as text.")
        size = self.vocab_size
        if size is not None and not (isinstance(size, int) and 2 <= size <= MAX_VOCAB_SIZE):
            raise refusal("vocab_size", size, f"use a whole number from 2 to {MAX_VOCAB_SIZE}, or null.")
        if not _is_between(self.validation_fraction, 0, 1):
            raise refusal("validation_fraction", self.validation_fraction, "use a number above 0 and below 1.")
        if self.cache_dir is not None and not _is_name(self.cache_dir):
            raise refusal("cache_dir", self.cache_dir, "give a folder, or null for the user's cache folder.")

    @property
    def paths(self) -> tuple[str | None, ...]:
        """One entry for each part of the blend; None stands for the default corpus."""
        return _as_tuple(self.path)

    @property
    def validation_paths(self) -> tuple[str, ...]:
        return () if self.validation_path is None else _as_tuple(self.validation_path)

    @property
    def formats(self) -> tuple[str, ...]:
        """One for each of `paths` and then of `validation_paths`."""
        if isinstance(self.format, tuple):
            return self.format
        return (self.format,) * len(self.paths + self.validation_paths)

    @property
    def cache_root(self) -> str:
        """`cache_dir` with its default filled in."""
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moe-plugin")
        return os.path.expanduser(self.cache_dir or default)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and low < value < high
