"""Plain text: one row for the file, or one for each line."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from stages.corpus import filenames
from stages.corpus.readers.fields import Reading
from stages.corpus.readers.opening import text_blocks, whole_lines
from stages.corpus.streams import Piece, piece, piece_of
from stages.messages import UserError

_JSON_LINES = re.compile(rb'(\s*\{\s*".*":.*\}[ \t]*(\n|\Z)){2}')


def read(path: Path, reading: Reading) -> Iterator[Piece]:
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
