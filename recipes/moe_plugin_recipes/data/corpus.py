"""A blend of token streams, cut into training and validation sequences."""

import hashlib
import json
import logging
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, SupportsIndex

import numpy as np

from moe_plugin.errors import ConfigError
from moe_plugin_recipes.data import order
from moe_plugin_recipes.data.cache import cache_folder, tokenise
from moe_plugin_recipes.data.config import DataConfig, refusal
from moe_plugin_recipes.data.indexed import IndexedTokens
from moe_plugin_recipes.data.sources import Source, fill_sources
from moe_plugin_recipes.data.tokenizer import load_tokenizer

_log = logging.getLogger(__name__)


class Tokens(Protocol):
    """One source's documents, end to end."""

    digest: str
    documents: int | None  # None if the format does not record them

    def __len__(self) -> int: ...

    def read(self, start: int, count: int) -> np.ndarray:
        """A new int64 array [count]."""


@dataclass(frozen=True)
class _Part:
    source: Source
    tokens: Tokens
    split: order.Split | order.Unsplit
    span: int  # Tokens in a sequence. Neighbours share none, so no held-out token is ever trained on.

    def sequence(self, position: int) -> np.ndarray:
        return self.tokens.read(position * self.span, self.span)

    def __str__(self) -> str:
        return self.source.describe(self.tokens.documents)


@dataclass(frozen=True)
class TrainingSequences:
    """Item i, for any i >= 0, is an int64 array [sequence_length + 1]. There is no last item, and so no `len`."""

    _parts: Sequence[_Part]
    _blend: order.Blend
    _seed: int

    def __getitem__(self, index: SupportsIndex) -> np.ndarray:
        if (index := operator.index(index)) < 0:
            raise IndexError(f"training sequences are numbered from 0, not {index}")
        number, drawn = self._blend.locate(index)
        part = self._parts[number]
        epoch, within = divmod(drawn, part.split.training)
        chosen = order.shuffled(within, part.split.training, f"{self._seed} {number} {epoch}")
        return part.sequence(part.split.training_position(chosen))


@dataclass(frozen=True)
class ValidationSequences:
    """Held-out int64 arrays [sequence_length + 1], blended as in training. A longer set extends a shorter one."""

    _parts: Sequence[_Part]
    _blend: order.Blend
    _samples: int

    def __len__(self) -> int:
        return self._samples

    @property
    def available(self) -> int:
        """How many different sequences are held out."""
        return sum(part.split.held_out for part in self._parts)

    def __getitem__(self, index: SupportsIndex) -> np.ndarray:
        number, drawn = self._blend.locate(range(self._samples)[index])
        part = self._parts[number]
        chosen = order.shuffled(drawn % part.split.held_out, part.split.held_out, "validation")
        return part.sequence(part.split.held_out_position(chosen))


class Corpus:
    """The data of one run; see `open_corpus`.

    Attributes:
        vocab_size: Every id is below it.
        description: One line for the log.
        fingerprint: Covers all that decides a training sequence, apart from the seed. It covers no path or machine.
    """

    def __init__(self, parts: Sequence[_Part], weights: Sequence[float] | None, vocab_size: int) -> None:
        self._parts = [part for part in parts if part.split.training]
        self._held_out = [part for part in parts if part.split.held_out]
        own_validation = [part for part in parts if not part.split.training]
        self._blend = order.Blend(weights or [part.split.training for part in self._parts] or [1])
        self._held_out_blend = (
            order.Blend([x.split.held_out for x in own_validation]) if own_validation else self._blend
        )
        self.vocab_size = vocab_size

        shares = list(zip(self._parts, self._blend.shares, strict=False))
        state = [(part.tokens.digest, part.span, part.split.held_out, str(share)) for part, share in shares]
        self.fingerprint = hashlib.sha256(json.dumps([order.VERSION, vocab_size, state]).encode()).hexdigest()[:32]

        named = [_listed([f"{part} at {float(share):.1%}" if share < 1 else str(part) for part, share in shares])]
        named.append(_listed([str(part) for part in own_validation]))
        training = sum(part.split.training * part.span for part in parts)
        held_out = sum(part.split.held_out * part.span for part in parts)
        self.description = (
            f"{', validated on '.join(filter(None, named))}: {training:,} training and {held_out:,} held-out tokens, "
            f"vocabulary {vocab_size:,}"
        )

    def training(self, seed: int) -> TrainingSequences:
        """An endless data set whose item i depends on `seed` and i alone."""
        return TrainingSequences(self._parts, self._blend, seed)

    def validation(self, samples: int) -> ValidationSequences:
        """Exactly `samples` held-out sequences, which repeat if there are fewer."""
        if samples < 0:
            raise ValueError(f"samples={samples}: use 0 or more")
        return ValidationSequences(self._held_out, self._held_out_blend, samples)

    def validation_by_path(self, samples: int) -> dict[str, ValidationSequences]:
        """The same from each path alone."""
        return {
            x.source.path or str(x.source): ValidationSequences([x], order.Blend([1]), samples) for x in self._held_out
        }

    def unigram_entropy(self, samples: int) -> float:
        """The least loss, in nats, that a model blind to context can have on `validation(samples)`."""
        if samples < 1:
            raise ValueError(f"samples={samples}: use 1 or more")
        sequences = self.validation(samples)
        counts = np.zeros(self.vocab_size, np.int64)
        for index in range(samples):
            np.add.at(counts, sequences[index][1:], 1)
        frequencies = counts[counts > 0] / counts.sum()
        return float(frequencies @ np.log(1 / frequencies))


def open_corpus(
    config: DataConfig, sequence_length: int, *, training: bool = True, old_selection: bool = False
) -> Corpus:
    """Checks the data, and tokenises text that is not yet in the cache. Every rank may call this at once.

    Args:
        training: whether training sequences are needed. If not, a `validation_path` is all that is opened.
        old_selection: see `fill_sources`.

    Raises:
        ConfigError: For anything wrong with the files, the tokenizer or the cache folder.
    """
    if sequence_length < 1:
        raise ConfigError(f"sequence_length={sequence_length}: use 1 or more.")
    keyed = [(path, "path") for path in config.paths] + [(path, "validation_path") for path in config.validation_paths]
    entries = [Source(path, kind, key) for (path, key), kind in zip(keyed, config.formats, strict=True)]
    if config.validation_paths and not training:
        entries = entries[len(config.paths) :]
    sources = fill_sources(entries, cache_folder(config), old_selection)
    tokenizer = load_tokenizer(config.tokenizer)
    vocab_size = config.vocab_size or tokenizer.vocab_size
    if vocab_size != tokenizer.vocab_size and (config.tokenizer != "bytes" or any(source.texts for source in sources)):
        reason = f"data.tokenizer={config.tokenizer!r} has {tokenizer.vocab_size} tokens."
        fix = "Remove data.vocab_size, which is only for token files without their tokenizer."
        raise refusal("vocab_size", vocab_size, f"{reason} {fix}")
    has_fields = any(source.layout(file).format != "text" for source in sources for file in source.texts)
    if config.text_key != DataConfig.text_key and not has_fields:
        _log.warning("data.text_key=%r has no effect: no file is read as JSONL, Parquet or Arrow.", config.text_key)

    parts = {}
    # Token files first: their faults show in seconds, whereas tokenising may take hours.
    for source in sorted(sources, key=lambda source: bool(source.texts)):
        tokens: Tokens = tokenise(source, tokenizer, config) if source.texts else IndexedTokens(source, vocab_size)
        parts[source] = _cut(source, tokens, config, sequence_length + 1)
    return Corpus([parts[source] for source in sources], config.weights, vocab_size)


def _cut(source: Source, tokens: Tokens, config: DataConfig, span: int) -> _Part:
    count, least = len(tokens) // span, 1 if config.validation_paths else 2
    if count < least:
        needs = "one sequence needs" if least == 1 else "one training and one validation sequence need"
        reason = f"has {len(tokens):,} tokens, but {needs} {least * span:,}."
        raise source.refusal(f"{reason} Add data, or shorten the sequence length of {span - 1}.")
    if config.validation_paths:
        return _Part(source, tokens, order.Unsplit(count, held_out=source.key != "path"), span)
    return _Part(source, tokens, order.Split(count, config.validation_fraction), span)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
