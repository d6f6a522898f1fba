"""Plain text: one row for the file, or one for each line."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stages.corpus.readers.fields import Reading
from stages.corpus.readers.opening import text_blocks, whole_lines
from stages.corpus.streams import Piece, piece, piece_of


def read(path: Path, reading: Reading) -> Iterator[Piece]:
    reading.record_kind(path, chat=False)
    if reading.lines is None:
        yield from map(piece, text_blocks(path))
        yield piece(b"", [0])
    elif reading.lines in ("wikitext", "ptb"):
        yield from _as_published(path, reading.lines)
    else:
        yield from _lines(path)


def _lines(path: Path) -> Iterator[Piece]:
    """Lines without their line feeds, however long."""
    open_line = False
    for block in filter(None, text_blocks(path)):
        feeds = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
        yield piece(block.replace(b"\n", b""), feeds - np.arange(len(feeds)))
        open_line = not block.endswith(b"\n")
    if open_line:
        yield piece(b"", [0])


def _as_published(path: Path, style: str) -> Iterator[Piece]:
    """The rows that the hub has: PTB's lines are stripped, and WikiText's are whole unless they are blank."""
    for block in whole_lines(path, text_blocks(path)):
        lines = block.decode().removesuffix("\n").split("\n")
        yield piece_of(map(str.strip, lines) if style == "ptb" else (f"{x}\n" if x.strip() else "" for x in lines))
