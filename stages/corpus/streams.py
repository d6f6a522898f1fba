"""Rows of text as a stream of bounded pieces, and the array operations that reshape it.

A piece is UTF-8 bytes and the positions in them at which rows end, as `RaggedWriter.write` takes them. A long row
spans many pieces, so memory never depends on a row's size. Masks have one entry for each row of the stream.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from stages.util.ragged import Ragged, RaggedWriter

PIECE_BYTES = 4 << 20

Piece = tuple[np.ndarray, np.ndarray]
Stream = Iterable[Piece]


def piece(data: bytes, ends: Iterable[int] | np.ndarray = ()) -> Piece:
    return np.frombuffer(data, np.uint8), np.asarray(ends, np.int64)


def piece_of(texts: Iterable[str]) -> Piece:
    rows = Ragged.of_texts(texts)
    return rows.values, rows.offsets[1:]


def read(rows: Ragged, count: int | None = None) -> Iterator[Piece]:
    """The first `count` rows. Pieces hold whole characters, and a row ends in the piece that has its last byte."""
    ends = rows.offsets[1:][:count]
    start = done = 0
    while done < len(ends):
        stop = character_start(rows, min(start + PIECE_BYTES, int(ends[-1])))
        reached = int(np.searchsorted(ends, stop, "right"))
        yield rows.read(start, stop), np.asarray(ends[done:reached]) - start
        start, done = stop, reached


def character_start(rows: Ragged, position: int) -> int:
    """The first position from `position` on that is not inside a character."""
    for byte in rows.read(position, position + 3).tolist():
        if byte & 0xC0 != 0x80:  # not one of UTF-8's continuation bytes
            break
        position += 1
    return position


def write(stream: Stream, out: Path) -> tuple[int, int]:
    """Store the stream as a Ragged, and give its numbers of rows and bytes."""
    with RaggedWriter(out, np.uint8) as writer:
        for values, ends in stream:
            writer.write(values, ends)
    return writer.documents, writer.size


def append(stream: Stream, text: str, mask: np.ndarray) -> Iterator[Piece]:
    """Add `text` to the end of the marked rows."""
    extra = np.frombuffer(text.encode(), np.uint8)
    for values, ends, marked in _marked(stream, mask):
        if len(extra) and marked.any():
            values = np.insert(values, ends[marked].repeat(len(extra)), np.tile(extra, marked.sum()))
            ends = ends + len(extra) * marked.cumsum()
        yield values, ends


def join(stream: Stream, separator: str, last: np.ndarray) -> Iterator[Piece]:
    """Join runs of rows, each of which closes at a row marked in `last`."""
    for values, ends, marked in _marked(append(stream, separator, ~last), last):
        yield values, ends[marked]


def select(stream: Stream, mask: np.ndarray) -> Iterator[Piece]:
    """Only the marked rows."""
    row, padded = 0, np.append(mask, False)
    for values, ends in stream:
        lengths = np.diff(ends, prepend=0, append=len(values))  # the last is of a row that goes on in the next piece
        kept = padded[row : row + len(lengths)]
        yield values[kept.repeat(lengths)], lengths[:-1][kept[:-1]].cumsum()
        row += len(ends)


def drop_newline(stream: Stream, mask: np.ndarray) -> Iterator[Piece]:
    """Take one final line feed off the marked rows."""
    for values, ends, marked in _marked(stream, mask):
        cut = marked & (np.diff(ends, prepend=0) > 0)
        cut[cut] = values[ends[cut] - 1] == ord("\n")
        yield np.delete(values, ends[cut] - 1), ends - cut.cumsum()


def rewrite(stream: Stream, change: Callable[[str], str]) -> Iterator[Piece]:
    """`change` applied to each whole row, which must therefore fit in memory."""
    begun: list[str] = []
    for values, ends in stream:
        *texts, rest = cut_texts(values, ends)
        if texts:
            texts[0], begun = "".join([*begun, texts[0]]), []
            yield piece_of(map(change, texts))
        begun.append(rest)


def cut_texts(values: np.ndarray, ends: np.ndarray) -> list[str]:
    """The text before each end, and then what follows the last."""
    data = values.tobytes()
    return [data[start:stop].decode() for start, stop in pairwise([0, *ends.tolist(), len(data)])]


def file_lines(rows: Ragged, style: str, count: int | None = None) -> Stream:
    """Rows as the lines of the file that they were read from, line feeds included."""
    blank = rows.lengths[:count] == 0
    if style == "wikitext":
        return append(read(rows, count), " \n", blank)
    every = np.ones_like(blank)
    if style == "ptb":
        return _indent(append(read(rows, count), " \n", every), len(every))
    return append(read(rows, count), "\n", every)


def _indent(stream: Stream, count: int) -> Stream:
    """Put a space before each row, by adding the space to the previous row and moving that row's end back."""
    inner = np.arange(count) < count - 1
    moved = ((values, ends - marked) for values, ends, marked in _marked(append(stream, " ", inner), inner))
    return chain([piece(b" ")] if count else [], moved)


def _marked(stream: Stream, mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    row = 0
    for values, ends in stream:
        yield values, ends, mask[row : row + len(ends)]
        row += len(ends)
