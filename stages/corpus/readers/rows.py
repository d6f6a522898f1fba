"""Any data file as rows. Arrow is imported only for the formats that need it."""

from collections.abc import Iterator
from pathlib import Path

from stages.corpus import filenames
from stages.corpus.readers import txt
from stages.corpus.readers.fields import Reading
from stages.corpus.streams import Piece


def read_file(path: Path, reading: Reading) -> Iterator[Piece]:
    match filenames.kind(path.name)[0]:
        case "json":
            from stages.corpus.readers import jsons

            return jsons.read(path, reading)
        case "csv" | "tsv" as form:
            from stages.corpus.readers import tables

            return tables.read(path, reading, ",;\t|" if form == "csv" else "\t,;|")
        case "parquet":
            from stages.corpus.readers import parquet

            return parquet.read(path, reading)
        case _:
            return txt.read(path, reading)
