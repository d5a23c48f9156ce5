"""One text column of a Parquet or Arrow file, streamed. pyarrow loads only when there is such a file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_plugin_recipes.data.config import refusal
from moe_plugin_recipes.data.formats import NAMES, recognise
from moe_plugin_recipes.data.sources import Source

_ROWS = 128  # decoded at once; a row may be a whole book
_BUFFER = 2**20  # Without a buffer, pyarrow reads a row group's whole column, and a file may be one row group.


def check_table(source: Source, file: Path, column: str) -> None:
    with _batches(source, file, column):
        pass


def read_column(source: Source, file: Path, column: str) -> Iterator[str]:
    import pyarrow as pa

    row = 0
    with _batches(source, file, column) as batches:
        for batch in batches:
            values = batch.column(column)
            values.validate(full=True)  # pyarrow trusts a file's offsets, and damaged ones would crash it.
            for start in range(0, len(values), _ROWS):
                for text in values.slice(start, _ROWS).cast(pa.large_string()).to_pylist():
                    row += 1
                    if text is None:
                        fix = "Make it a string, or remove the row."
                        raise source.refusal(f"{file} row {row} has null as its {column!r}. {fix}")
                    yield text


@contextlib.contextmanager
def _batches(source: Source, file: Path, column: str) -> Iterator[Iterator[Any]]:
    """The file's record batches, once it is sure that they have a text `column`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    layout = source.layout(file)
    try:
        with file.open("rb") as stream:
            if layout.format == "parquet":
                table = pq.ParquetFile(stream, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True)
                _require_text(source, file, table.schema_arrow, column)
                yield table.iter_batches(_ROWS, columns=[column], use_threads=False)
            elif stream.peek(6).startswith(b"ARROW1"):
                reader = pa.ipc.open_file(stream)
                _require_text(source, file, reader.schema, column)
                yield map(reader.get_batch, range(reader.num_record_batches))
            else:  # Arrow's stream format, which Hugging Face's datasets library writes.
                reader = pa.ipc.open_stream(stream)
                _require_text(source, file, reader.schema, column)
                yield reader
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        found = recognise(file, layout)
        damaged = f"is damaged, or is not in {NAMES[layout.format]} format ({error}). Download or write it again."
        raise source.refusal(f"{file} {found or damaged}") from error


def _require_text(source: Source, file: Path, schema: Any, column: str) -> None:
    import pyarrow as pa

    fix = "Name the column that holds the text."
    if schema.names.count(column) != 1:
        problem = "several such columns" if column in schema.names else f"no such column, only {schema.names[:20]}"
        raise refusal("text_key", column, f"{file} has {problem}. {fix}")
    kind = schema.field(column).type
    values = kind.value_type if pa.types.is_dictionary(kind) else kind
    # Some writers store strings as bytes. The cast in `read_column` checks that they are UTF-8.
    if values not in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()):
        raise refusal("text_key", column, f"that column of {file} holds {kind}, not text. {fix}")
