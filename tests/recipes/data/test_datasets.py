"""Published datasets, with their cards, metadata and splits, and validation data of its own."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

CARD = "---\nlicense: odc-by\n---\n# The card\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"text": [text]}), name)
        elif name.endswith(".arrow"):
            with pa.ipc.new_stream(name, pa.schema({"text": pa.string()})) as file:
                file.write_table(pa.table({"text": [text]}))
        else:
            Path(name).write_text(json.dumps({"text": text}) if name.endswith(".jsonl") else text)


LAYOUTS = {
    "hub": {
        "d/README.md": CARD,
        "d/LICENSE": "x",
        "d/figure.png": "\0",
        "d/load.py": "x",
        "d/data/train-00000-of-00001.parquet": "tttt",
        "d/data/validation-00000-of-00001.parquet": "vvvv",
        "d/data/test-00000-of-00001.parquet": "x",
    },
    "saved to disk": {
        "d/dataset_dict.json": "{}",
        "d/train/data-00000-of-00001.arrow": "tttt",
        "d/train/cache-0af3.arrow": "x",
        "d/train/state.json": "{}",
        "d/train/dataset_info.json": "{}",
        "d/test/data-00000-of-00001.arrow": "vvvv",
    },
    "jsonl": {"d/README.md": "# No YAML", "d/train/dev-notes.jsonl": "tttt", "d/val.jsonl": "vvvv"},
    "text": {"d/README.md": "\ufeff" + CARD.replace("\n", "\r\n"), "d/latest.txt": "tttt", "d/a.valid.txt": "vvvv"},
    "named by the card": {
        "d/README.md": "---\nconfigs:\n- data_files:\n  - {split: train, path: [dev.to/*]}\n"
        "  - {split: test, path: b/*}\n---\n",
        "d/dev.to/0.jsonl": "tttt",
        "d/b/0.jsonl": "vvvv",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("path", ["d", "d/*"])
def test_only_the_training_split_of_a_dataset_is_trained_on(cached_ids, corpus, layout, path):
    write(LAYOUTS[layout])
    assert bytes(cached_ids(path)) == b"tttt\0"
    assert "of held-out splits left out" in corpus(path, length=1).description


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dataset_as_the_validation_path_gives_its_held_out_split(corpus, layout):
    write(LAYOUTS[layout])
    data = corpus("d", length=4, validation_path="d")
    assert bytes(data.training(0)[3].tolist()) == b"tttt\0" and bytes(data.validation(2)[1].tolist()) == b"vvvv\0"


def test_the_card_also_decides_for_a_pattern_that_does_not_match_it(cached_ids):
    write(LAYOUTS["named by the card"])
    assert bytes(cached_ids("d/**/*.jsonl")) == b"tttt\0"


def test_a_held_out_split_is_read_when_it_is_named(cached_ids):
    write(LAYOUTS["hub"])
    assert bytes(cached_ids("d/data/validation-*")) == b"vvvv\0"


def test_a_dataset_with_only_held_out_splits_is_refused(refused):
    write({"d/README.md": CARD, "d/test.parquet": "vvvv"})
    assert "no data: all there is metadata or of held-out splits" in refused("d")


def test_a_folder_of_source_code_keeps_its_readme_and_its_tests(cached_ids):
    write({"d/README.md": "one", "d/main.py": "two", "d/test/a.py": "three"})
    assert bytes(cached_ids("d")) == b"one\0two\0three\0"


@pytest.mark.parametrize("pattern", ["pile/*", "pile/**", "pile/**/*"])
def test_a_pattern_takes_the_folders_that_it_matches(cached_ids, caplog, pattern):
    write({"pile/train/00.jsonl": "a", "pile/train/01.jsonl": "b", "pile/val.jsonl": "c", "pile/test.jsonl": "d"})
    write({"pile/__pycache__/a.pyc": "\0"})
    assert bytes(cached_ids(pattern)) == b"d\0a\0b\0c\0"
    assert "test.jsonl is named like a held-out split" in caplog.text


def test_with_validation_data_of_its_own_every_sequence_is_trained_on(corpus):
    write({"a": "".join(letter * 4 for letter in "abcdefghij"), "b": "x" * 12, "c": "y" * 4})
    data = corpus("a", length=3, validation_path=("b", "c"))
    assert sorted(chr(data.training(0)[index][0]) for index in range(10)) == list("abcdefghij")
    assert sorted(chr(sequence[0]) for sequence in data.validation(4)) == list("xxxy")
    assert data.fingerprint == corpus("a", length=3, validation_path="b").fingerprint != corpus("a", 3).fingerprint


def test_validation_data_that_is_also_trained_on_is_refused(refused):
    write({"d/a": "a" * 99, "d/b": "b" * 99})
    assert refused("d", validation_path="d/b").startswith("data.validation_path='d/b': d/b is also in data.path")
