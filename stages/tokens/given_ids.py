"""Rows that were ids when they were read. Until now they are text: each id a decimal number, and then a space.

A minus sign marks an id that is not scored.
"""

from pathlib import Path

import numpy as np

from stages.messages import UserError
from stages.util.ragged import Ragged, RaggedWriter

ENCODING = "given ids"
_BLOCK = 1 << 22  # bytes


def write(documents: Ragged, vocab_size: int, out: Path) -> None:
    with RaggedWriter(out, np.uint16 if vocab_size <= 1 << 16 else np.uint32) as writer:
        start, done, ends = 0, 0, documents.offsets[1:]
        while done < len(ends):
            block = documents.read(start, start + _BLOCK).tobytes()
            block = block[: block.rfind(b" ") + 1]
            ids = np.abs(np.array(block.split(), np.int64))
            if ids.max(initial=0) >= vocab_size:
                raise UserError(
                    f"The rows hold the id {ids.max():,}, but the tokenizer has only {vocab_size:,}. Name the "
                    "tokenizer that made them with model= or tokenizer=."
                )
            reached = int(np.searchsorted(ends, start + len(block), "right"))
            writer.write(ids, np.searchsorted(token_ends(block, ids), ends[done:reached] - start, "right"))
            start, done = start + len(block), reached


def scored_ranges(row: np.ndarray) -> np.ndarray:
    """The first byte of each run of ids that are scored, and the byte after its last."""
    edges = np.r_[0, np.flatnonzero(row == ord(" ")) + 1]
    is_scored = row[edges[:-1]] != ord("-")
    return edges[np.flatnonzero(np.diff(is_scored, prepend=False, append=False))].reshape(-1, 2)


def token_ends(text: bytes, ids: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord(" ")) + 1
