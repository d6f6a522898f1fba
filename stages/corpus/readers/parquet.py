"""Parquet: only the text column is read, in batches of about a block."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from stages.corpus import filenames
from stages.corpus.readers import opening
from stages.corpus.readers.fields import Reading, is_messages
from stages.corpus.streams import Piece
from stages.libraries import arrow_string_types
from stages.messages import UserError


def read(path: Path, reading: Reading) -> Iterator[Piece]:
    compressed = filenames.kind(path.name)[1]
    with tempfile.TemporaryFile() if compressed else path.open("rb") as file:
        if compressed:  # the index is at the end, so the reader must be able to seek
            file.writelines(opening.blocks(path))
        try:
            yield from _read(path, pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False), reading)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} cannot be read as parquet: {error} It may be cut short or misnamed.") from None


def _read(path: Path, file: Any, reading: Reading) -> Iterator[Piece]:
    field = reading.choose(path, file.schema_arrow.names)
    row, size = 1, 0
    for group in range(file.num_row_groups):
        metadata = file.metadata.row_group(group)
        opening.check_unpacked(path, size + metadata.total_byte_size)
        rows = min(max(opening.BLOCK_BYTES * metadata.num_rows // max(metadata.total_byte_size, 1), 1), 1024)
        for batch in file.iter_batches(rows, [group], [field], use_threads=False):
            column = batch[field]
            if pa.types.is_dictionary(column.type):
                column = column.dictionary_decode()
            column.validate(full=True)
            if column.type in arrow_string_types() and not is_messages(field):
                values, ends = reading.from_arrow(path, column.cast(pa.large_string()))
            else:
                places = (f"{path}, row {number}" for number in range(row, row + len(column)))
                values, ends = reading.from_values(field, zip(places, column.to_pylist(), strict=True))
            row, size = row + len(column), size + len(values)
            opening.check_unpacked(path, size)
            yield values, ends
