"""A shard of JSON Lines that is stored as it is. A draw needs the count of its rows, and parses only a few thousand."""

import hashlib
import json
from array import array
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np

from stages.corpus import filenames
from stages.corpus.readers import opening
from stages.messages import UserError, progress
from stages.util.executor import in_background

BLOCK_BYTES = 4 << 20
_ROWS, _OFFSETS = "rows.jsonl", "offsets.npy"
_PLAIN_BREAKS = (b'}\n{"text":"', b'}\n{"text": "')  # the end of one line and the start of the next
_OVERLAP = max(map(len, _PLAIN_BREAKS)) - 1
_QUEUED_CALLS = 24  # with a queue, inflating seldom waits for the other thread


@dataclass(frozen=True)
class UnparsedRows:
    """Rows of JSON Lines that are parsed on demand. It has the methods of a `Ragged` of text that a sampler uses."""

    path: Path  # `text` needs the unpacked copy of a compressed file here
    offsets: np.ndarray

    @classmethod
    def open(cls, data: Path) -> "UnparsedRows | None":
        path = next(data.glob(f"{_ROWS}*"), None)
        return cls(path, np.load(data / _OFFSETS)) if path else None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        """The length of each line, which is an upper bound on the length of the line's text."""
        return np.diff(self.offsets)

    def text(self, index: int) -> str:
        start, stop = self.offsets[index : index + 2].tolist()
        with self.path.open("rb", buffering=0) as file:  # a memory map would read far ahead of each row
            file.seek(start)
            line = file.read(stop - start)
        try:
            text = json.loads(line.decode())["text"]
            return text.encode().decode()  # which refuses half of a surrogate pair
        except (ValueError, AttributeError) as error:
            raise UserError(
                f"Line {index + 1} of the dataset is not valid JSON ({error}). Repair or remove it."
            ) from None


def write_unparsed(path: Path, data: Path, unpacked: Path) -> str | None:
    """Store the file and return its MD5, if each of its lines opens with its text. Otherwise store nothing.

    If the file is compressed, its lines are written to `unpacked` too.
    """
    file_format, compression = filenames.kind(path.name)
    if file_format != "json":
        return None
    stored = data / (f"{_ROWS}.{compression}" if compression else _ROWS)
    digest, lines = hashlib.md5(usedforsecurity=False), _LineFinder()
    with (
        unpacked.open("wb") if compression else nullcontext() as unpacked_file,
        closing(_copy_in_steps(path, stored, digest.update)) as copying,
        closing(opening.blocks(path, BLOCK_BYTES)) as blocks,
        in_background(_QUEUED_CALLS) as start,
        progress("Reading", None, "B") as bar,
    ):
        for block in takewhile(lambda _: lines.are_plain, blocks):
            start(lines.add, block)
            if unpacked_file:
                start(unpacked_file.write, block)
            start(next, copying, None)  # on two cores, a thread of its own would slow the inflating
            bar.update(len(block))
        if lines.are_plain:
            start(list, copying)
    if (offsets := lines.offsets()) is None:
        stored.unlink(missing_ok=True)
        unpacked.unlink(missing_ok=True)
        return None
    np.save(data / _OFFSETS, offsets)
    return digest.hexdigest()


def _copy_in_steps(source: Path, target: Path, add_to_hash: Callable[[bytes], None]) -> Generator[None, None, None]:
    """Each step copies half a block, which is about what a block of text compresses to."""
    with source.open("rb") as original, target.open("wb") as file:
        while block := original.read(BLOCK_BYTES // 2):
            add_to_hash(block)
            file.write(block)
            yield


class _LineFinder:
    """Finds where lines start, in blocks that may end anywhere, and checks the bytes around each line feed."""

    def __init__(self) -> None:
        self.are_plain = True  # whether no line so far may be blank, null, too long or a part of a longer record
        self._starts = array("q")
        self._size = 0
        self._tail = b"}\n"  # the last bytes that were seen; at first, as if a line came before the file

    def add(self, block: bytes) -> None:
        self._find_starts(self._tail + block[:_OVERLAP], self._size - len(self._tail))  # breaks that span two blocks
        self._find_starts(block, self._size)
        self._tail = (self._tail + block[-_OVERLAP:])[-_OVERLAP:]
        self._size += len(block)
        if self._starts and self._size - self._starts[-1] > opening.MAX_ROW_BYTES + _OVERLAP:
            self.are_plain = False

    def offsets(self) -> np.ndarray | None:
        """The start of each line and then the size of the file, or None unless all lines are plain."""
        if not (self.are_plain and self._starts and self._tail.endswith(b"}\n") and self._tail.count(b"\n") == 1):
            return None
        offsets = np.append(self._starts, self._size)
        return offsets if np.diff(offsets).max() <= opening.MAX_ROW_BYTES else None

    def _find_starts(self, block: bytes, position: int) -> None:
        """Look at each line feed that has enough bytes around it in this block, which starts at `position`."""
        place, stop = 0, max(len(block) + 1 - _OVERLAP, 0)
        while (place := block.find(b"\n", place + 1, stop)) > 0:
            self.are_plain &= block.startswith(_PLAIN_BREAKS, place - 1)
            self._starts.append(position + place + 1)
