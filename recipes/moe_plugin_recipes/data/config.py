"""The recipe's `data:` section."""

import math
import os
from dataclasses import dataclass

from moe_plugin.errors import ConfigError

MAX_VOCAB_SIZE = 2**31  # Megatron stores ids as int32.


def refusal(key: str, value: object, reason: str) -> ConfigError:
    """The error for `data.<key>`. File names and libraries' messages may hold line breaks; the result never does."""
    return ConfigError(" ".join(f"data.{key}={value!r}: {reason}".splitlines()))


@dataclass(frozen=True)
class DataConfig:
    """Where the tokens come from. Construction checks the values, and `open_corpus` the files."""

    path: str | tuple[str, ...] | None = None
    """A text or JSONL file, a folder, a pattern or a Megatron prefix. Several make a blend; None is Python's source."""
    weights: tuple[float, ...] | None = None
    """Each path's share of the sequences; by default in proportion to its size."""
    tokenizer: str = "bytes"
    """`bytes`, or a Hugging Face name or folder."""
    text_key: str = "text"
    """The field of a JSONL record that holds its text."""
    vocab_size: int | None = None
    """For .bin/.idx data whose tokenizer is not at hand."""
    validation_fraction: float = 0.02
    """The share of each path that is held out."""
    cache_dir: str | None = None
    """Where tokenised text is kept; by default in the user's cache folder."""

    def __post_init__(self) -> None:
        for key in ("path", "weights"):
            if isinstance(getattr(self, key), list):
                object.__setattr__(self, key, tuple(getattr(self, key)))
        if self.path is not None and not (self.paths and all(map(_is_name, self.paths))):
            raise refusal("path", self.path, "give a path or a list of paths, or null for the default corpus.")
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
            raise refusal("text_key", self.text_key, "name the JSONL field that holds the text, such as text.")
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
        return self.path if isinstance(self.path, tuple) else (self.path,)

    @property
    def cache_root(self) -> str:
        """`cache_dir` with its default filled in."""
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moe-plugin")
        return os.path.expanduser(self.cache_dir or default)


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and low < value < high
