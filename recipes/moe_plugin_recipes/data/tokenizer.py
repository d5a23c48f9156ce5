"""Text to ids: UTF-8 bytes, or a Hugging Face tokenizer read from its JSON, which runs none of its code."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from moe_plugin_recipes.data.config import refusal

_log = logging.getLogger(__name__)

# For tokenizers that, like GPT-2's, leave naming the end token to code in `transformers`.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(Protocol):
    identity: str  # Changes whenever the ids could.
    vocab_size: int
    end_of_document: Sequence[int]

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...


def load_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        return _Bytes()
    try:
        return _HuggingFace(name)
    except Exception as error:  # `tokenizers` raises bare Exceptions, and the Hub client those of its HTTP library.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        fix = "Check the name and your access to it. Use bytes, or a Hub model or folder with a tokenizer.json."
        raise refusal("tokenizer", name, f"cannot be loaded ({cause:.200}). {fix}") from error


class _Bytes:
    identity = "bytes"
    vocab_size = 256
    end_of_document: Sequence[int] = (0,)  # Text files hold no NUL, so the vocabulary can stay a power of two.

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class _HuggingFace:
    def __init__(self, name: str) -> None:
        import tokenizers

        definition, settings = tokenizer_files(name)
        # Stored truncation and padding are meant for inference, and would cut documents short.
        spec = json.dumps(json.loads(definition.read_bytes()) | {"truncation": None, "padding": None})
        loaded: Any = tokenizers.Tokenizer.from_str(spec)
        self._name = name
        self._encoder = loaded.compile() if hasattr(loaded, "compile") else loaded  # A separate step since 1.0.
        vocabulary = self._encoder.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1  # Ids may have gaps.
        self.end_of_document: Sequence[int] = self._ending(vocabulary, settings)
        # The library's version is left out: nodes that share a cache need not tokenise again after an upgrade.
        self.identity = hashlib.sha256(f"{spec}{self.end_of_document}".encode()).hexdigest()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        try:
            encodings = self._encoder.encode_batch(texts, add_special_tokens=False)
        except Exception as error:
            reason = f"cannot encode the text ({error}). Use a tokenizer that covers every character."
            raise refusal("tokenizer", self._name, reason) from error
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def _ending(self, vocabulary: dict[str, int], settings: Path | None) -> list[int]:
        named = json.loads(settings.read_bytes()).get("eos_token") if settings else None
        if named is not None:
            token = named["content"] if isinstance(named, dict) else named
            if token not in vocabulary:
                raise ValueError(f"the eos_token {token!r} of tokenizer_config.json is not in its vocabulary")
            return [vocabulary[token]]
        for token in _USUAL_ENDS:
            if token in vocabulary:
                return [vocabulary[token]]
        _log.warning("data.tokenizer=%r names no eos_token, so a blank line ends each document.", self._name)
        return list(self._encoder.encode("\n\n", add_special_tokens=False).ids)


def tokenizer_files(name: str) -> tuple[Path, Path | None]:
    """The tokenizer.json, and the tokenizer_config.json if there is one."""
    local = Path(os.path.expanduser(name))
    if local.exists() or name.startswith(("/", ".", "~")):
        definition = local if local.is_file() else local / "tokenizer.json"
        settings = definition.with_name("tokenizer_config.json")
        return definition, settings if settings.exists() else None

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    definition = Path(hf_hub_download(name, "tokenizer.json"))
    try:
        return definition, Path(hf_hub_download(name, "tokenizer_config.json"))
    except errors.EntryNotFoundError as error:
        # An outage must not pass for a missing file, or ranks would end their documents differently.
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if unreachable and try_to_load_from_cache(name, "tokenizer_config.json") is None:
            raise
        return definition, None
