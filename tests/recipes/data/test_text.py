import bz2
import gzip
import importlib
import json
import lzma
import sys
from pathlib import Path

import pytest

from moe_plugin_recipes.data.text import PIECE

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
TEXT = "naïve 語\n\nline\u2028three\n"
JSONL = '{"text": "naïve 語\\n", "id": 1}\n{"text": ""}\n{"id": 2, "text": "a\u2028b \\ud83d\\ude00"}\n'
SAVED = {
    "clean": ("", lambda text: text.encode()),
    "bom": ("", lambda text: text.encode("utf-8-sig")),
    "crlf": ("", lambda text: text.replace("\n", "\r\n").encode()),
    "gzip": (".gz", lambda text: gzip.compress(text.encode("utf-8-sig"))),
    "gzip members": (".GZ", lambda text: gzip.compress(text.encode()[:3]) + gzip.compress(text.encode()[3:])),
    "bzip2": (".bz2", lambda text: bz2.compress(text.encode())),
    "xz": (".xz", lambda text: lzma.compress(text.encode())),
    "zstd frames": (".zst", lambda text: zstd.compress(text.encode()[:3]) + zstd.compress(text.encode()[3:])),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", TEXT, TEXT + "\0"),
        ("a.jsonl", JSONL, "naïve 語\n\0a\u2028b 😀\0"),
        ("a.JSON", "\n" + JSONL.replace("\n", "\n \n").rstrip(), "naïve 語\n\0a\u2028b 😀\0"),
    ],
    ids=["text", "jsonl", "blank lines"],
)
def test_tokens_do_not_depend_on_how_the_file_was_saved(cached_ids, form, name, content, expected):
    suffix, save = SAVED[form]
    Path(name + suffix).write_bytes(save(content))
    assert bytes(cached_ids(name + suffix)).decode() == expected


@pytest.mark.parametrize("unit", ["word ", "語\n", "x"])
def test_long_document_is_cut_without_loss(cached_ids, unit):
    text = unit * (3 * PIECE // len(unit) + 5)
    Path("a.txt").write_bytes(text.replace("\n", "\r\n").encode())
    Path("a.jsonl").write_text(json.dumps({"body": text}))
    assert bytes(cached_ids("a.txt")) == bytes(cached_ids("a.jsonl", text_key="body")) == text.encode() + b"\0"


@pytest.mark.parametrize(
    ("line", "key", "expected"),
    [
        (b'{"text": "cut off', "path", "is not JSON"),
        (b'{"text": "a"} {"text": "b"}', "path", "is not JSON"),
        (b"[", "path", "opens a JSON array"),
        (b'["text"]', "path", "is not a JSON object"),
        (b'{"text": null}', "path", "has null as its 'text'"),
        (b'{"text": "\\ud83d"}', "path", "has an escape for half"),
        (b'{"text": "caf\xe9"}', "path", "is not UTF-8"),
        (b'{"body": "a"}', "text_key", "has no such field, only ['body']"),
    ],
)
def test_broken_record_is_named_by_file_and_line(refused, line, key, expected):
    Path("d").mkdir()
    Path("d/a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b'\n{"text": "fine"}\n')
    message = refused("d")
    assert message.startswith(f"data.{key}=")
    assert f"d/a.jsonl line 3 {expected}" in message
    assert not [file for file in Path(".cache").rglob("*") if file.suffix in (".tokens", ".partial")]


@pytest.mark.parametrize(
    ("content", "line"),
    [(b"fine\n" * PIECE + b"caf\xe9", PIECE + 1), ("text".encode("utf-16"), 1), ("text".encode("utf-16-le"), 1)],
    ids=["latin-1", "utf-16", "utf-16 without a mark"],
)
def test_other_encodings_are_refused(refused, content, line):
    Path("a.txt").write_bytes(content)
    assert f"a.txt line {line} is not UTF-8" in refused("a.txt")


@pytest.mark.parametrize("form", ["gzip", "bzip2", "xz"])
@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[5:]], ids=["truncated", "headless"])
def test_damaged_archive_is_refused(refused, prose, form, damage):
    suffix, save = SAVED[form]
    Path("a" + suffix).write_bytes(damage(save(prose(500))))
    assert refused("a" + suffix).startswith(f"data.path='a{suffix}': cannot read")


def test_text_key_without_jsonl_is_reported(corpus, prose, caplog):
    Path("a.csv").write_text(prose(100))
    corpus("a.csv", text_key="body")
    assert "data.text_key='body' has no effect" in caplog.text


@pytest.mark.parametrize("content", [zstd.compress(JSONL.encode())[:-4], JSONL.encode()], ids=["cut", "misnamed"])
def test_broken_zstd_file_is_named(refused, content):
    Path("a.jsonl.zst").write_bytes(content)
    assert "cannot read a.jsonl.zst" in refused("a.jsonl.zst")
