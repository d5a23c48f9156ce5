"""Files whose names do not say what they hold, and the formats that corpora ship in."""

import gzip
import io
import json
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

DOCUMENTS = ["naïve 語\r\n", "", "a\u2028b 😀", *(f"document {number}" for number in range(300))]
TOKENS = "".join(text + "\0" for text in DOCUMENTS if text).encode()
JSONL = "".join(json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(DOCUMENTS))
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 2147483648\n"


def table(kind=None):
    return pa.table({"id": range(len(DOCUMENTS)), "text": pa.array(DOCUMENTS, kind)})


def write_arrow(data, name, writer=pa.ipc.new_stream):
    with writer(name, data.schema) as file:
        file.write_table(data, max_chunksize=200)


@pytest.mark.parametrize("name", ["AA/wiki_00", "AA/part-00000", "AA/part-00000.gz", "AA/c4.txt"])
@pytest.mark.parametrize("lead", ["", "\ufeff\n"], ids=["clean", "bom and blank line"])
def test_jsonl_under_another_name_is_refused_until_the_format_is_named(refused, cached_ids, name, lead):
    Path("AA").mkdir()
    content = (lead + JSONL).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert f"{name} is named like plain text" in refused("AA") and "data.format=jsonl" in refused("AA")
    assert bytes(cached_ids("AA", format="jsonl")) == TOKENS


def test_raw_json_is_trained_on_only_while_the_format_says_so(corpus, refused, cached_ids):
    Path("a").write_text(JSONL)
    assert bytes(cached_ids("a", format="text")) == JSONL.encode() + b"\0"
    corpus("a", format="text")
    assert "data.format=jsonl" in refused("a"), "the cache must not hide the question"


@pytest.mark.parametrize(
    "content",
    [json.dumps({"text": "word " * 10**5}), json.dumps([{"text": "a"}] * 9, indent=1)],
    ids=["long record", "array"],
)
def test_other_shapes_of_json_are_ambiguous_too(refused, content):
    Path("a").write_text(content)
    assert "data.format" in refused("a")


@pytest.mark.parametrize("start", ['{"text": is how a record begins', "{\\rtf1", "[1] A note", "version https://x"])
def test_prose_that_begins_like_a_record_is_plain_text(cached_ids, caplog, start):
    Path("wiki_00").write_text(start + "\nmore")
    assert bytes(cached_ids("wiki_00")) == f"{start}\nmore\0".encode() and not caplog.text


def test_records_without_the_text_field_get_a_warning(corpus, caplog):
    Path("a").write_text(JSONL.replace('"text"', '"content"'))
    corpus("a")
    assert "['id', 'content']" in caplog.text and "data.format=jsonl" in caplog.text


@pytest.mark.parametrize("name", ["a", "a.txt", "a.jsonl", "a.jsonl.zst", "a.parquet", "a.arrow", "a.npy"])
def test_a_git_lfs_pointer_is_named(refused, name):
    Path(name).write_text(POINTER)
    message = refused(name)
    assert f"{name} is a Git LFS pointer" in message and ("data.format=text" in message) == (name in ("a", "a.txt"))


def test_a_megatron_pair_of_git_lfs_pointers_is_named(refused):
    for name in ("a.bin", "a.idx"):
        Path(name).write_text(POINTER)
    assert "a.bin is a Git LFS pointer" in refused("a")


def test_each_path_of_a_blend_can_have_its_own_format(corpus):
    Path("wiki_00").write_text(JSONL)
    Path("book").write_text("some words " * 20)
    pq.write_table(table(), "held")
    said = corpus(("wiki_00", "book"), validation_path="held", format=("JSONL", "auto", "parquet")).description
    assert "'wiki_00' (1 JSONL file, 302 documents) at" in said and "'book' (1 text file, 1 document) at" in said
    assert "validated on 'held' (1 Parquet file, 302 documents)" in said


WRITERS = {
    "a.parquet": lambda name: pq.write_table(table(), name, row_group_size=70),
    "large.PARQUET": lambda name: pq.write_table(table(pa.large_string()), name, compression="zstd"),
    "bytes.parquet": lambda name: pq.write_table(table(pa.binary()), name),
    "categories.parquet": lambda name: pq.write_table(table(pa.dictionary(pa.int32(), pa.string())), name),
    "stream.arrow": lambda name: write_arrow(table(), name),
    "views.arrow": lambda name: write_arrow(table(pa.string_view()), name),
    "file.feather": lambda name: write_arrow(table(), name, pa.ipc.new_file),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_documents_give_the_same_tokens_in_every_format(cached_ids, corpus, name):
    WRITERS[name](name)
    Path("a.jsonl").write_text(JSONL)
    assert bytes(cached_ids(name)) == TOKENS
    assert corpus(name).fingerprint == corpus("a.jsonl").fingerprint


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow", "file.feather"])
def test_a_truncated_table_is_called_damaged(refused, name):
    WRITERS[name](name)
    Path(name).write_bytes(Path(name).read_bytes()[:-1000])
    assert f"{name} is damaged" in refused(name)


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow"])
def test_a_table_with_an_overwritten_block_is_called_damaged(refused, name):
    WRITERS[name](name)
    data = Path(name).read_bytes()
    at = data.index(b"document")
    Path(name).write_bytes(data[: at - 100] + b"\xfe" * 200 + data[at + 100 :])
    assert f"{name} is damaged" in refused(name)


@pytest.mark.parametrize("write", [pq.write_table, write_arrow], ids=["parquet", "arrow"])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"content": ["a"], "url": ["b"]}, "has no such column, only ['content', 'url']"),
        ({"text": [[1, 2]]}, "holds list<"),
        ({"text": ["a", None]}, "row 2 has null as its 'text'"),
    ],
)
def test_a_table_without_its_text_says_what_it_has(refused, write, columns, expected):
    write(pa.table(columns), name := "a.parquet" if write is pq.write_table else "a.arrow")
    assert expected in refused(name)


def write_zip(name):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("a.txt", "words")


def write_tar(name):
    with tarfile.open(name, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("part-0", WRITERS["a.parquet"], "is in Parquet format. Set data.format=parquet"),
        ("a.jsonl", WRITERS["stream.arrow"], "is in Arrow format"),
        ("a.arrow", WRITERS["a.parquet"], "is in Parquet format"),
        ("a.jsonl", lambda name: Path(name).write_bytes(gzip.compress(JSONL.encode())), "is compressed as .gz"),
        ("a.zip", write_zip, "is a ZIP archive"),
        ("a.tar.gz", write_tar, "is a tar archive"),
        ("a.csv", lambda name: Path(name).write_text('id,"text"\n1,words\n'), "is a CSV or TSV table"),
    ],
)
def test_another_format_is_named_as_what_it_is(refused, name, write, expected):
    write(name)
    assert f"{name} {expected}" in refused(name)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("part-00.npy", "<u2", {"vocab_size": 50280}),
        ("part-00.npy", "<u4", {"vocab_size": 100278}),
        ("part-00.npy", "<u4", {"vocab_size": 50280, "format": "uint32"}),
        ("train.bin", "<u2", {"vocab_size": 50280, "format": "uint16"}),
        ("with-header.npy", ">i8", {"vocab_size": 50280}),
    ],
)
def test_token_arrays_are_read_in_place(corpus, name, dtype, options):
    ids = np.arange(options["vocab_size"] - 1000, options["vocab_size"])
    Path("d").mkdir()
    np.save(f"d/{name}", ids.astype(dtype)) if "header" in name else ids.astype(dtype).tofile(f"d/{name}")
    if name.startswith("part"):
        Path("d/part-00.csv.gz").write_bytes(gzip.compress(b"0,1000,id,source,1\n"))
    data = corpus("d", length=9, **options)
    read = [*(data.training(0)[index] for index in range(98)), *data.validation(2)]
    assert sorted(np.concatenate(read)) == ids.tolist()


@pytest.mark.parametrize(
    ("dtype", "cut", "vocab_size", "expected"),
    [
        ("<u4", 0, 50280, "looks like uint32"),
        ("<u2", 0, 100278, "It was read as uint32"),
        ("<u2", 0, None, "beyond a vocabulary of 256"),
        ("<u2", 1, 50280, "It is truncated"),
    ],
)
def test_a_token_array_of_another_width_is_not_misread(refused, dtype, cut, vocab_size, expected):
    Path("a.npy").write_bytes(np.arange(1000, 2000).astype(dtype).tobytes()[cut:])
    assert expected in refused("a.npy", vocab_size=vocab_size)


def test_a_numpy_file_of_objects_is_not_unpickled(refused):
    np.save("a.npy", np.array([[1], [2, 3]], object))
    assert "holds Python objects" in refused("a.npy")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_memory_does_not_grow_with_a_table(name):
    def peak(megabytes):
        rows = [np.random.default_rng(row).bytes(1024).hex() for row in range(512 * megabytes)]
        (pq.write_table if name == "a.parquet" else write_arrow)(pa.table({"text": rows}), name)  # One row group.
        code = f"from moe_plugin_recipes.data import *; open_corpus(DataConfig({name!r}), 8); "
        code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        return int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)

    assert peak(100) < 1.2 * peak(10)
