"""Documents from text and JSONL files, in pieces of bounded size."""

import importlib
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from moe_plugin.errors import ConfigError
from moe_plugin_recipes.data.config import refusal
from moe_plugin_recipes.data.sources import Source

PIECE = 2**17  # Characters. Tokenizers need about a hundred times their input in memory.
MAX_LINE = 2**27  # Characters of one JSONL record, which must be parsed whole.

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD, ".zstd": _ZSTD}  # modules with an `open`
_JSONL = (".jsonl", ".ndjson", ".json")  # Megatron's own examples and C4 call their JSONL .json.
# Where a cut changes no token: at the last lone space between words or, in text without one, the last line break.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S(?=\n)", re.DOTALL))


class Layout(NamedTuple):
    """All that a file's name decides."""

    compression: str | None
    is_jsonl: bool


def layout(file: Path) -> Layout:
    name = Path(file.name.lower())
    if name.suffix in _CODECS:
        return Layout(name.suffix, Path(name.stem).suffix in _JSONL)
    return Layout(None, name.suffix in _JSONL)


def read_pieces(source: Source, text_key: str, advance: Callable[[int], object]) -> Iterator[str | None]:
    """The source's text in order, with a None after each document. `advance` is told of the bytes read from disk."""
    for file in source.texts:
        compression, is_jsonl = layout(file)
        codec = importlib.import_module(_CODECS[compression]) if compression else None
        try:
            with io.BufferedReader(_MeteredFile(file, advance), PIECE) as raw:
                binary = codec.open(raw) if codec else raw
                # Undecodable bytes pass as surrogates so that `_check` can name their line. They get no further.
                with io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape") as stream:
                    if is_jsonl:
                        for record in _records(source, file, stream, text_key):
                            yield from _document(record[at : at + PIECE] for at in range(0, len(record), PIECE))
                    else:
                        yield from _document(_blocks(source, file, stream))
        except (OSError, EOFError, lzma.LZMAError, zlib.error, getattr(codec, "ZstdError", OSError)) as error:
            fix = "Check that it is readable, complete and in the format that its name says."
            raise source.refusal(f"cannot read {file} ({error}). {fix}") from error


class _MeteredFile(io.FileIO):
    def __init__(self, file: Path, advance: Callable[[int], object]) -> None:
        super().__init__(file)
        self._advance = advance

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        self._advance(count or 0)
        return count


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
