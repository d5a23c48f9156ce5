import json
import random
import string

import numpy as np
import pytest

from moe_plugin.errors import ConfigError
from moe_plugin_recipes.data import DataConfig, open_corpus


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test works in its own folder, with its own default cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def prose():
    def make(words, seed=0):
        rng = random.Random(seed)
        spellings = ["".join(rng.choices(string.ascii_lowercase + "é語", k=rng.randint(1, 8))) for _ in range(200)]
        return "".join(rng.choice(spellings) + rng.choice("      \n") for _ in range(words))

    return make


@pytest.fixture
def corpus():
    def make(path, length=16, **options):
        return open_corpus(DataConfig(path=path, **options), length)

    return make


@pytest.fixture
def refused(corpus):
    """The message that the data is refused with, which must be one line."""

    def message(path, **options):
        with pytest.raises(ConfigError) as caught:
            corpus(path, **options)
        (line,) = str(caught.value).splitlines()
        return line

    return message


@pytest.fixture
def cached_ids(corpus, tmp_path_factory):
    """All the ids of one path, read from a fresh cache as the manual describes its format."""

    def read(path, **options):
        cache = tmp_path_factory.mktemp("cache")
        corpus(path, length=1, cache_dir=str(cache), **options)
        (file,) = cache.glob("tokens-v1/*.tokens")
        data = file.read_bytes()
        assert data[:12] == b"MOETOKEN\1\0\0\0"
        return np.frombuffer(data, f"<u{data[12]}", offset=56).tolist()

    return read


@pytest.fixture
def megatron_data():
    def write(prefix, documents, dtype=np.int32):
        import torch
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
        for document in documents:
            builder.add_item(torch.tensor(document))
            builder.end_document()
        builder.finalize(f"{prefix}.idx")
        return prefix

    return write


@pytest.fixture
def word_tokenizer(tmp_path):
    """Writes a Hugging Face folder whose tokens are words with the space before them, as GPT-2's are."""

    def write(name, vocabulary, settings=None, **extra):
        split = {"type": "Split", "pattern": {"Regex": r" ?\w+|\s"}, "behavior": "Isolated", "invert": False}
        model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
        definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": split, "model": model, **extra}
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "tokenizer.json").write_text(json.dumps(definition))
        if settings is not None:
            (tmp_path / name / "tokenizer_config.json").write_text(json.dumps(settings))
        return name

    return write
