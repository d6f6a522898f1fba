"""CSV and TSV, with every cell read as text. The `csv` module in strict mode refuses broken quoting."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from stages.corpus.readers import opening
from stages.corpus.readers.fields import Reading
from stages.corpus.streams import Piece
from stages.messages import UserError

_QUOTING = 'Put a cell that has a quote, a separator or a line end in quotes, and double the quotes inside it ("").'


class _Header(NamedTuple):
    names: list[str]
    separator: str
    spaced: bool  # a space follows each separator, as in a typed file, and is no part of the cell


class _Lines:
    """The lines of a file, for `csv.reader`. It keeps those of the current row, and refuses a row past the limit."""

    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self._path, self._blocks = path, blocks
        self.row: list[str] = []
        self.row_size = 0
        self.row_line = 1  # the number of the row's first line

    def __iter__(self) -> Iterator[str]:
        for block in self._blocks:
            for line in io.StringIO(block):
                self.row.append(line)
                self.row_size += len(line)
                if self.row_size > opening.MAX_ROW_BYTES:
                    opening.check_row(f"{self.place},", self.row_size)
                yield line

    @property
    def place(self) -> str:
        return f"{self._path}, line {self.row_line}"

    def end_row(self) -> None:
        self.row_line += len(self.row)
        self.row, self.row_size = [], 0


def read(path: Path, reading: Reading, separators: str) -> Iterator[Piece]:
    """The separator is the first of `separators` with which the header has the text field."""
    csv.field_size_limit(max(csv.field_size_limit(), opening.MAX_ROW_BYTES))
    blocks = (block.decode() for block in opening.whole_lines(path, opening.text_blocks(path)))
    start = ""
    for block in blocks:  # read on until the header has begun
        start += block
        if not all(_precedes_header(line, separators) for line in io.StringIO(start)):
            break
    else:
        return
    header = _find_header(path, start, separators, reading)
    layout = reading.choose(path, header.names, " The header must be the first line.")
    required = [layout.spellings[mark] for mark in layout.marks]
    lines, batch, size = _Lines(path, chain([start], blocks)), [], 0
    for record in _records(lines, header, required, separators):
        batch.append((lines.place, record))
        size += len(lines.place) + lines.row_size
        if len(lines.row) > 1 and header.separator == "\t":
            _note_if_rows_may_be_merged(lines, header, reading)
        if size >= opening.BLOCK_BYTES:
            yield reading.from_records(layout, batch)
            batch, size = [], 0
    yield reading.from_records(layout, batch)


def _note_if_rows_may_be_merged(lines: _Lines, header: _Header, reading: Reading) -> None:
    """Warn if a quote joined several lines. Many TSV files quote nothing, so such a quote may be ordinary text."""
    if all(line.count("\t") == len(header.names) - 1 for line in lines.row if line.strip()):
        reading.notes.setdefault(
            "merged rows",
            f"{lines.place}: a quote opens a cell, so {len(lines.row)} lines were read as one row, though each could "
            f"be a row of its own. If the file quotes nothing, save it as CSV or JSON Lines.",
        )


def _precedes_header(line: str, separators: str) -> bool:
    """A blank row, or the line by which Excel states its separator."""
    return not line.strip(f" \t\n{separators}") or bool(re.fullmatch("sep=.\n", line))


def _find_header(path: Path, start: str, separators: str, reading: Reading) -> _Header:
    lines = [line for line in io.StringIO(start) if not _precedes_header(line, separators)]
    headers = []
    for separator in separators:
        try:
            names = next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            continue
        as_written = next(csv.reader(lines[:1], delimiter=separator))
        spaced = len(names) > 1 and lines[0].count(f"{separator} ") >= len(names) - 1 and as_written != names
        headers.append(_Header(names, separator, spaced))
    if not headers:
        raise UserError(f"{path}, line 1: the header has a stray quote. {_QUOTING}")
    return max(headers, key=lambda header: (reading.find(header.names) is not None, len(header.names)))


def _records(lines: _Lines, header: _Header, required: list[str], separators: str) -> Iterator[dict[str, Any]]:
    """Yield each row's cells. An empty cell in a required column is None, but an empty pair of quotes is ""."""
    dialect: dict[str, Any] = {"delimiter": header.separator, "skipinitialspace": header.spaced}
    past_header = False
    try:
        for cells in csv.reader(lines, strict=True, **dialect):
            if not past_header:
                past_header = not _precedes_header(lines.row[0], separators)
            elif len(cells) == len(header.names):
                record: dict[str, Any] = dict(zip(header.names, cells, strict=True))
                for name in required:
                    if not record[name] and not _is_quoted("".join(lines.row), header.names.index(name), dialect):
                        record[name] = None
                yield record
            elif lines.row[0].strip(f" \t\n{header.separator}"):
                problem = f"this row does not have {len(header.names)} cells like the header, or has a stray quote"
                raise UserError(f"{lines.place}: {problem}. {_QUOTING}")
            lines.end_row()
    except csv.Error as error:
        problem = "a quote is never closed" if "end of data" in str(error) else "this row has a stray quote"
        raise UserError(f"{lines.place}: {problem}. {_QUOTING}") from None


def _is_quoted(row: str, column: int, dialect: dict[str, Any]) -> bool:
    """Whether an empty cell was written as "", which `csv` cannot tell before Python 3.13.

    Tripling every quote leaves the cells where they are, and puts something into each one that had quotes.
    """
    cells = next(csv.reader(io.StringIO(row.replace('"', '"""')), **dialect))
    return bool(cells[column])
