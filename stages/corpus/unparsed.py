"""A shard of JSON Lines that is stored as it is. A draw needs the count of its rows, and parses only a few thousand."""

import hashlib
import io
import json
import os
import sys
from contextlib import closing
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stages.corpus import filenames
from stages.corpus.readers import opening
from stages.messages import UserError, progress
from stages.util.executor import in_background

FILES = ("rows.jsonl", "offsets.npy")
_STARTS = (b'{"text":"', b'{"text": "')
_QUEUED_BLOCKS = 16  # with a queue, inflating, hashing and writing seldom wait for each other


@dataclass(frozen=True)
class UnparsedRows:
    """Rows of JSON Lines that are parsed on demand. It has the methods of a `Ragged` of text that a sampler uses."""

    path: Path
    offsets: np.ndarray

    @classmethod
    def open(cls, data: Path) -> "UnparsedRows | None":
        if not (data / FILES[0]).exists():
            return None
        return cls(data / FILES[0], np.load(data / FILES[1]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        """The length of each line, which is an upper bound on the length of the line's text."""
        return np.diff(self.offsets)

    def prefetch(self, indices: np.ndarray) -> None:
        """Let the system read these rows in the background, so that `text` does not wait for the disk on each."""
        if sys.platform == "linux":
            with self.path.open("rb") as file:
                for start, stop in zip(self.offsets[indices].tolist(), self.offsets[indices + 1].tolist(), strict=True):
                    os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_WILLNEED)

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


def write_unparsed(path: Path, data: Path) -> str | None:
    """Store the file and return the MD5 of its lines, if each of them opens with its text. Otherwise store nothing."""
    if filenames.kind(path.name)[0] != "json":
        return None
    digest, ends, size = hashlib.md5(usedforsecurity=False), [np.zeros(1, np.int64)], 0
    with (
        (data / FILES[0]).open("wb") as file,
        closing(opening.blocks(path)) as blocks,
        in_background(_QUEUED_BLOCKS) as start_hashing,
        in_background(_QUEUED_BLOCKS) as start_writing,
        progress("Reading", None, "B") as bar,
    ):
        for block in opening.whole_lines(path, blocks):
            if (line_ends := _line_ends(block)) is None:
                size = 0
                break
            start_hashing(digest.update, block)
            start_writing(_write_without_caching, file, block)
            ends.append(line_ends + size)
            size += len(block)
            bar.update(len(block))
    if not size:
        (data / FILES[0]).unlink()
        return None
    np.save(data / FILES[1], np.concatenate(ends))
    return digest.hexdigest()


def _write_without_caching(file: BinaryIO, block: bytes) -> None:
    """Write the block, and drop earlier blocks from the page cache. Filling it is slow, and a draw reads few rows."""
    file.write(block)
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _line_ends(block: bytes) -> np.ndarray | None:
    """Where each line ends, or None if one of them may be blank, null or a part of a longer record."""
    lines = io.BytesIO(block).readlines()
    if all(map(bytes.startswith, lines, repeat(_STARTS))) and all(map(bytes.endswith, lines, repeat(b"}\n"))):
        return np.fromiter(map(len, lines), np.int64).cumsum()
    return None
