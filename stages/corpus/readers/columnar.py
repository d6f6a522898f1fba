"""Parquet and Arrow files: only the columns that are needed are read, in batches of about a block."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet

from stages.corpus import filenames
from stages.corpus.conversations import without_nulls
from stages.corpus.readers import opening
from stages.corpus.readers.fields import Reading
from stages.corpus.readers.layouts import Layout
from stages.corpus.streams import Piece
from stages.messages import UserError
from stages.util.libraries import arrow_string_types

_ARROW_FILE = b"ARROW1"  # `datasets` writes the stream format, which has no mark


def read(path: Path, reading: Reading) -> Iterator[Piece]:
    form, compressed = filenames.kind(path.name)
    with tempfile.TemporaryFile() if compressed else path.open("rb") as file:
        if compressed:  # the index is at the end, so the reader must be able to seek
            file.writelines(opening.blocks(path))
            file.seek(0)
        try:
            yield from (_read_parquet if form == "parquet" else _read_arrow)(path, file, reading)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} cannot be read as {form}: {error} It may be cut short or misnamed.") from None


def _read_parquet(path: Path, source: BinaryIO, reading: Reading) -> Iterator[Piece]:
    file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
    layout = reading.choose(path, file.schema_arrow.names)
    columns = _columns(reading, layout, file.schema_arrow)

    def batches() -> Iterator[Any]:
        for group in range(file.num_row_groups):
            metadata = file.metadata.row_group(group)
            opening.check_unpacked(path, metadata.total_byte_size)
            rows = min(max(opening.BLOCK_BYTES * metadata.num_rows // max(metadata.total_byte_size, 1), 1), 1024)
            yield from file.iter_batches(rows, [group], columns, use_threads=False)

    return _rows(path, reading, layout, batches())


def _read_arrow(path: Path, source: BinaryIO, reading: Reading) -> Iterator[Piece]:
    has_index = source.read(len(_ARROW_FILE)) == _ARROW_FILE
    source.seek(0)
    reader = pa.ipc.open_file(source) if has_index else pa.ipc.open_stream(source)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if has_index else reader
    layout = reading.choose(path, reader.schema.names)
    columns = _columns(reading, layout, reader.schema)
    return _rows(path, reading, layout, (batch.select(columns) for batch in batches))


def _columns(reading: Reading, layout: Layout, schema: Any) -> list[str]:
    return reading.columns(layout, schema.names, [one.name for one in schema if one.type in arrow_string_types()])


def _rows(path: Path, reading: Reading, layout: Layout, batches: Iterable[Any]) -> Iterator[Piece]:
    row, size = 1, 0
    for batch in batches:
        batch.validate(full=True)
        column = batch[layout.field]
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.type in arrow_string_types() and reading.takes_a_column(layout):
            values, ends = reading.from_arrow(path, column.cast(pa.large_string()))
        else:
            places = (f"{path}, row {number}" for number in range(row, row + len(batch)))
            values, ends = reading.from_records(layout, zip(places, map(_record, batch.to_pylist()), strict=True))
        row, size = row + len(batch), size + len(values)
        opening.check_unpacked(path, size)
        yield values, ends


def _record(columns: dict[str, Any]) -> dict[str, Any]:
    """A row without Arrow's null fields. Lists of numbers are skipped, since they are long and hold no objects."""
    return {name: value if _are_numbers(value) else without_nulls(value) for name, value in columns.items()}


def _are_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)
