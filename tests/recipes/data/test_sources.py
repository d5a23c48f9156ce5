import os
import sysconfig
from pathlib import Path

import pytest


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_folder_is_read_recursively_by_name_without_its_hidden_and_empty_files(cached_ids, corpus):
    write({"d/z.md": "four", "d/b/c.jsonl": '{"text": "two"}', "d/a": "one", "elsewhere/x": "three"})
    write({"d/.git/HEAD": "no", "d/._a": "no", "d/Thumbs.db": "no", "d/__pycache__/a.pyc": "no", "d/_SUCCESS": ""})
    Path("d/link").symlink_to("../elsewhere")
    assert bytes(cached_ids("d")) == b"one\0two\0three\0four\0"
    assert "5 hidden or empty left out" in corpus("d", length=1).description


def test_pattern_selects_files(cached_ids):
    write({"d/a.txt": "one", "d/b/c.txt": "two", "d/b/logo.png": "\0"})
    assert bytes(cached_ids("d/**/*.txt")) == b"one\0two\0"


@pytest.mark.parametrize("name", ["my données/Été 1.TXT", "take[1].txt", ".hidden"])
def test_file_is_read_whatever_its_name(cached_ids, name):
    write({name: "some text"})
    assert bytes(cached_ids(name)) == b"some text\0"


def test_cache_inside_the_data_folder_is_not_data(corpus, prose):
    write({"d/a": prose(100)})
    assert corpus("d", cache_dir="d").fingerprint == corpus("d", cache_dir="d").fingerprint


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        ({}, "no\nwhere", "no file, folder or Megatron prefix"),
        ({}, "s3://bucket/data", "mounted file system"),
        ({"a": ""}, "a", "the file is empty"),
        ({"d/.a": "text", "d/b": ""}, "d", "empty or hidden"),
        ({"a.bin": "x"}, "a.bin", "no a.idx beside it"),
        ({"a.idx": "x"}, "a", "no a.bin beside it"),
        ({"a.BIN": "x", "a.IDX": "x"}, "a.BIN", "lower-case"),
        ({"a": "x", "a.bin": "x", "a.idx": "x"}, "a", "Write a.bin"),
        ({"d/a.jsonl": "x", "d/a.bin": "x", "d/a.idx": "x"}, "d", "both Megatron data"),
        ({"d/a": "text " * 20, "d/logo.png": "PNG\0"}, "d", "d/logo.png line 1 is not UTF-8 text (it has a NUL"),
    ],
)
def test_bad_path_is_refused(refused, files, path, expected):
    write(files)
    message = refused(path)
    assert message.startswith(f"data.path={path!r}: ")
    assert expected in message


@pytest.mark.parametrize(("target", "expected"), [("gone", "broken link"), (".", "folder that contains it")])
def test_bad_link_is_refused(refused, prose, target, expected):
    write({"d/a": prose(100)})
    Path("d/link").symlink_to(target)
    assert expected in refused("d")


def test_pipe_is_refused_without_blocking(refused):
    os.mkfifo("pipe")
    assert "regular file" in refused("pipe")


def test_file_in_two_parts_of_a_blend_is_refused(refused, prose):
    write({"d/a": prose(100), "d/b": prose(100)})
    assert "d/b is included twice" in refused(("d", "d/b"))


def test_default_corpus_is_a_few_megabytes_of_the_standard_library(cached_ids):
    text = bytes(cached_ids(None))
    assert 2e6 < len(text) < 8e6
    assert Path(sysconfig.get_path("stdlib"), "heapq.py").read_bytes() in text.split(b"\0")
    assert b"\nbuild_time_vars = {" not in text  # Differs between builds of one Python version.
