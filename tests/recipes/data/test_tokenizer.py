import re
from pathlib import Path

import pytest

from moe_plugin_recipes.data.text import PIECE

WORDS = {"?": 0, "a": 1, " b": 2, "\n": 3}


@pytest.fixture(autouse=True)
def text(scratch):
    Path("a.jsonl").write_text('{"text": "a b b"}\n{"text": "a"}')


def test_long_file_gives_the_ids_of_its_whole_text(cached_ids, prose, word_tokenizer):
    text = prose(PIECE)
    Path("a.txt").write_text(text)
    words = re.findall(r" ?\w+|\s", text)
    # Ids beyond 16 bits, and stored truncation, would each corrupt the result.
    vocabulary = {word: 70_000 + number for number, word in enumerate(sorted(set(words)))} | {"?": 0, "</s>": 1}
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    folder = word_tokenizer("t", vocabulary, truncation=truncation)
    assert cached_ids("a.txt", tokenizer=folder) == [vocabulary[word] for word in words] + [1]


@pytest.mark.parametrize(
    ("extra", "settings", "end"),
    [
        ({"</s>": 4, "<stop>": 5}, {"eos_token": "<stop>"}, [5]),
        ({"</s>": 4, "<stop>": 5}, {"eos_token": {"content": "<stop>"}}, [5]),
        ({"<|endoftext|>": 4}, {"model_max_length": 2}, [4]),
        ({}, None, [3, 3]),
    ],
)
def test_each_document_ends_with_the_end_token(cached_ids, word_tokenizer, caplog, extra, settings, end):
    folder = word_tokenizer("t", WORDS | extra, settings)
    assert cached_ids("a.jsonl", tokenizer=folder) == [1, 2, 2, *end, 1, *end]
    assert ("names no eos_token" in caplog.text) == (not extra)


def test_vocabulary_covers_the_highest_id(corpus, word_tokenizer):
    folder = word_tokenizer("t", WORDS | {"</s>": 99})
    assert corpus("a.jsonl", length=1, tokenizer=f"{folder}/tokenizer.json").vocab_size == 100


def test_changed_tokenizer_is_not_served_from_the_cache(corpus, word_tokenizer):
    def seen(vocabulary, end):
        folder = word_tokenizer("t", vocabulary | {"x": 4, "y": 5}, {"eos_token": end})
        data = corpus("a.jsonl", length=2, tokenizer=folder)
        return sorted([data.training(0)[0].tolist(), data.validation(1)[0].tolist()])

    assert seen(WORDS, "x") == [[1, 2, 2], [4, 1, 4]]
    assert seen(WORDS, "y") == [[1, 2, 2], [5, 1, 5]]
    assert seen(WORDS | {"a": 2, " b": 1}, "y") == [[2, 1, 1], [5, 2, 5]]


@pytest.mark.parametrize("name", ["./missing", "not a model name", "empty", "broken", "endless"])
def test_unusable_tokenizer_is_refused(refused, word_tokenizer, name):
    Path("empty").mkdir()
    Path(word_tokenizer("broken", WORDS), "tokenizer.json").write_text("{")
    word_tokenizer("endless", WORDS, {"eos_token": "<absent>"})
    assert refused("a.jsonl", tokenizer=name).startswith(f"data.tokenizer={name!r}: cannot be loaded")


def test_vocab_size_cannot_contradict_the_tokenizer(refused):
    assert refused("a.jsonl", vocab_size=50257).startswith("data.vocab_size=50257: ")
