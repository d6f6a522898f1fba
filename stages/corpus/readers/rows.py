"""Any data file as rows. Arrow is imported only for the formats that need it."""

from collections.abc import Iterator
from pathlib import Path

from stages.corpus import filenames
from stages.corpus.readers import txt
from stages.corpus.readers.fields import Reading
from stages.corpus.streams import Piece
from stages.messages import UserError


def read_file(path: Path, reading: Reading) -> Iterator[Piece]:
    match filenames.kind(path.name)[0]:
        case "json":
            from stages.corpus.readers import jsons

            return jsons.read(path, reading)
        case "csv" | "tsv" as form:
            from stages.corpus.readers import tables

            return tables.read(path, reading, ",;\t|" if form == "csv" else "\t,;|")
        case "parquet" | "arrow":
            from stages.corpus.readers import columnar

            return columnar.read(path, reading)
        case "tar":
            raise UserError(f"{path} is a tar archive. Unpack it, and name the folder.")
        case _:
            return txt.read(path, reading)
