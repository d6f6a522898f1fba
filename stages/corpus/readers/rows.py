"""Reads any data file as rows, and plain text itself. Arrow is imported only for the formats that need it."""

import codecs
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from stages.corpus import filenames
from stages.corpus.readers import opening
from stages.corpus.readers.fields import Reading
from stages.corpus.readers.opening import text_blocks, whole_lines
from stages.corpus.streams import Piece, piece, piece_of
from stages.messages import UserError
from stages.util.files import check_is_no_lfs_pointer

_UNREAD = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "a spreadsheet. Save it as CSV, in UTF-8"),
    **dict.fromkeys(
        (".docx", ".doc", ".odt", ".pdf", ".epub"), "a formatted document. Save its text as .txt, in UTF-8"
    ),
    **dict.fromkeys((".npy", ".npz", ".pt", ".pkl", ".safetensors"), "a file of arrays. Save ids as rows of input_ids"),
    **dict.fromkeys((".7z", ".rar"), "an archive. Unpack it, and name the folder"),
}
_JSON_LINES = re.compile(rb'(\s*\{\s*".*":.*\}[ \t]*(\n|\Z)){2}')


def read_file(path: Path, reading: Reading) -> Iterator[Piece]:
    form = filenames.kind(path.name)[0]
    _check_is_data(path)
    if form is None and reading.text_field and reading.lines is None and _start_of(path).lstrip()[:1] in (b"{", b"["):
        form = "json"  # a field was asked for, and the name does not say that this is plain text
    match form:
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
            return _read_text(path, reading)


def _start_of(path: Path) -> bytes:
    with closing(opening.blocks(path)) as blocks:
        return next(blocks, b"").removeprefix(codecs.BOM_UTF8)


def _check_is_data(path: Path) -> None:
    """Refuse a file that only stands for the data, or whose format is known and cannot be read."""
    check_is_no_lfs_pointer(path)
    if path.suffix == ".dvc":
        raise UserError(f"{path} is DVC's pointer, not the data. Run `dvc pull {path}`, and name {path.stem}.")
    if path.suffix in (".bin", ".idx") and path.with_suffix(".idx").is_file():
        raise UserError(
            f"{path} is a part of Megatron's indexed dataset, which is not read. Name the text that it was made from, "
            "or save its ids as rows of input_ids."
        )
    if path.suffix.lower() in _UNREAD:
        raise UserError(f"{path} is {_UNREAD[path.suffix.lower()]}.")


def _read_text(path: Path, reading: Reading) -> Iterator[Piece]:
    if reading.rows_are == "questions":
        raise UserError(f"{path} is plain text. protocol=choices needs records of context, choices and label.")
    reading.record_kind(path, "text")
    reading.formats.add("text")
    if reading.domain_field:
        raise UserError(f"{path} is plain text, which has no field {reading.domain_field!r}. Set dataset.domain=file.")
    blocks = text_blocks(path)
    start = next(blocks)
    if _JSON_LINES.match(start):
        problem = f"{path} seems to hold JSON Lines. To have its records read, end its name with .jsonl."
        if filenames.kind(path.name)[0] is None:
            raise UserError(f"{problem} To have it read as text, end it with .txt.")
        reading.notes.setdefault("json as text", problem)
    blocks = chain([start], blocks)
    if reading.lines is None:
        yield from map(piece, filter(None, blocks))
        yield piece(b"", [0])
    elif reading.lines in ("wikitext", "ptb"):
        yield from _as_published(whole_lines(path, blocks), reading.lines)
    else:
        yield from _lines(blocks)


def _lines(blocks: Iterator[bytes]) -> Iterator[Piece]:
    """Lines without their line feeds, however long."""
    open_line = False
    for block in filter(None, blocks):
        feeds = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
        yield piece(block.replace(b"\n", b""), feeds - np.arange(len(feeds)))
        open_line = not block.endswith(b"\n")
    if open_line:
        yield piece(b"", [0])


def _as_published(blocks: Iterator[bytes], style: str) -> Iterator[Piece]:
    """The rows that the hub has: PTB's lines are stripped, and WikiText's are whole unless they are blank."""
    for block in blocks:
        lines = block.decode().removesuffix("\n").split("\n")
        yield piece_of(map(str.strip, lines) if style == "ptb" else (f"{x}\n" if x.strip() else "" for x in lines))
