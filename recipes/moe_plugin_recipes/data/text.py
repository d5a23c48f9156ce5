"""Documents from text, JSONL, Parquet and Arrow files, in pieces of bounded size."""

import contextlib
import csv
import importlib
import io
import json
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from moe_plugin.errors import ConfigError
from moe_plugin_recipes.data.config import refusal
from moe_plugin_recipes.data.formats import CODECS, recognise
from moe_plugin_recipes.data.sources import Source
from moe_plugin_recipes.data.tables import check_table, read_column

_log = logging.getLogger(__name__)

PIECE = 2**17  # Characters. Tokenizers need about a hundred times their input in memory.
MAX_LINE = 2**27  # Characters of one JSONL record, which must be parsed whole.

# Where a cut changes no token: at the last lone space between words or, in text without one, the last line break.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S(?=\n)", re.DOTALL))


def check_files(source: Source, text_key: str) -> None:
    """Looks at the start of every file, so that a wrong format is refused before hours of tokenising."""
    other_records = []
    for file in source.texts:
        kind = source.layout(file).format
        if source.format != "text":
            source.refuse_pointer(file)
        if kind in ("parquet", "arrow"):
            check_table(source, file, text_key)
        elif kind == "text" and source.format == "auto":
            with _opened(source, file, lambda _: None) as stream:
                fields = _leading_fields(file, stream)
            if text_key in fields and _is_table(file):
                reason = f"{file} is a CSV or TSV table with a {text_key!r} column, which is not a supported format."
                raise source.refusal(
                    f"{reason} Save it as JSONL or Parquet, or set data.format=text to train on it raw."
                )
            if text_key in fields:
                reason = (
                    f"{file} is named like plain text, but begins with a JSON record that has a {text_key!r} field."
                )
                raise source.refusal(f"{reason} Set data.format=jsonl, or data.format=text to train on the raw JSON.")
            if fields and not _is_table(file):
                other_records.append((file, fields))
    for file, fields in other_records[:1]:
        _log.warning(
            "%s is read as plain text, but begins with a JSON record with the fields %s. If it is JSONL, set "
            "data.format=jsonl and data.text_key.",
            file,
            fields[:20],
        )


def read_pieces(source: Source, text_key: str, advance: Callable[[int], object]) -> Iterator[str | None]:
    """The source's text in order, with a None after each document. `advance` is told of the bytes read from disk."""
    for file in source.texts:
        kind = source.layout(file).format
        if kind in ("parquet", "arrow"):
            yield from _documents(read_column(source, file, text_key))
            advance(file.stat().st_size)
            continue
        with _opened(source, file, advance) as stream:
            if kind == "jsonl":
                yield from _documents(_records(source, file, stream, text_key))
            else:
                yield from _document(_blocks(source, file, stream))


@contextlib.contextmanager
def _opened(source: Source, file: Path, advance: Callable[[int], object]) -> Iterator[TextIO]:
    compression = source.layout(file).compression
    codec = importlib.import_module(CODECS[compression]) if compression else None
    try:
        with io.BufferedReader(_MeteredFile(file, advance), PIECE) as raw:
            binary = codec.open(raw) if codec else raw
            # Undecodable bytes pass as surrogates so that `_check` can name their line. They get no further.
            with io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape") as stream:
                yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error, getattr(codec, "ZstdError", OSError)) as error:
        fix = "Check that it is readable, complete and in the format that its name says."
        raise source.refusal(f"cannot read {file} ({error}). {fix}") from error


def _is_table(file: Path) -> bool:
    return not {".csv", ".tsv"}.isdisjoint(suffix.lower() for suffix in file.suffixes[-2:])


def _leading_fields(file: Path, stream: TextIO) -> list[str]:
    """The names in a table's header, or in the JSON record that the file begins with. Prose has none."""
    head = stream.read(PIECE)
    if _is_table(file):
        return next(csv.reader([re.sub(r"[\t;]", ",", head[:4096].partition("\n")[0])]), [])
    if not (opening := re.match(r"\s*\[?\s*(?=\{)", head)):
        return []
    try:
        return list(json.JSONDecoder().raw_decode(head + stream.readline(MAX_LINE), opening.end())[0])
    except (ValueError, RecursionError):
        return []


class _MeteredFile(io.FileIO):
    def __init__(self, file: Path, advance: Callable[[int], object]) -> None:
        super().__init__(file)
        self._advance = advance

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        self._advance(count or 0)
        return count


def _documents(texts: Iterable[str]) -> Iterator[str | None]:
    for text in texts:
        yield from _document(text[at : at + PIECE] for at in range(0, len(text), PIECE))


def _document(blocks: Iterable[str]) -> Iterator[str | None]:
    rest = ""
    for block in blocks:
        if rest:
            cut = next((match.end() for pattern in _CUTS if (match := pattern.match(rest, len(rest) // 2))), len(rest))
            yield rest[:cut]
            rest = rest[cut:]
        rest += block
    if rest:
        yield rest
        yield None


def _blocks(source: Source, file: Path, stream: TextIO) -> Iterator[str]:
    line = 1
    while block := stream.read(PIECE):
        _check(source, file, line, block)
        line += block.count("\n")
        yield block


def _records(source: Source, file: Path, stream: TextIO, text_key: str) -> Iterator[str]:
    def broken(reason: str) -> ConfigError:
        return source.refusal(f"{file} line {number} {reason}")

    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE), ""), start=1):
        _check(source, file, number, line)
        if len(line) == MAX_LINE:
            raise broken(f"reaches the limit of {MAX_LINE:,} characters. Write one document on each line.")
        if line.isspace():
            continue
        if line.strip() == "[":
            raise broken("opens a JSON array, and only JSON Lines can be streamed. Write one object on each line.")
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise broken(f"is not JSON ({cause}). Write one whole object on each line.") from error
        if not isinstance(record, dict):
            raise broken(f'is not a JSON object. Write one {{"{text_key}": "..."}} on each line.')
        if text_key not in record:
            reason = f"{file} line {number} has no such field, only {list(record)[:20]}."
            raise refusal("text_key", text_key, f"{reason} Name the field that holds the text, or mend the line.")
        text = record[text_key]
        if not isinstance(text, str):
            raise broken(f"has {json.dumps(text):.40} as its {text_key!r}. Make it a string, or remove the line.")
        if _first_surrogate(text) >= 0:
            raise broken("has an escape for half a Unicode character (\\ud800 to \\udfff). Mend or remove the line.")
        yield text


def _check(source: Source, file: Path, first_line: int, text: str) -> None:
    # NUL is valid UTF-8, but marks a binary file or UTF-16.
    if faults := [at for at in (text.find("\0"), _first_surrogate(text)) if at >= 0]:
        if found := recognise(file, source.layout(file)):
            raise source.refusal(f"{file} {found}")
        line = first_line + text.count("\n", 0, min(faults))
        fix = "Save it as UTF-8 text or JSONL (plain, .gz, .bz2, .xz or .zst), or leave it out with a pattern"
        cause = " (it has a NUL byte)" if text[min(faults)] == "\0" else ""
        raise source.refusal(f"{file} line {line} is not UTF-8 text{cause}. {fix}.")


def _first_surrogate(text: str) -> int:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1
