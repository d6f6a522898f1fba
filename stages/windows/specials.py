"""Puts BOS and EOS at the edges of documents, or takes them away, so that each is there at most once."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stages.messages import UserError
from stages.util.ragged import Ragged, RaggedWriter
from stages.util.spans import Spans

BLOCK = 1 << 22  # tokens copied at a time
_NOWHERE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Edit:
    """The positions of ids to remove, and masks of the documents that get `bos` before them or `eos` after them."""

    removed: np.ndarray
    gets_bos: np.ndarray | None = None
    gets_eos: np.ndarray | None = None
    bos: int = 0
    eos: int = 0

    def __bool__(self) -> bool:
        return bool(len(self.removed) or np.any(self.gets_bos) or np.any(self.gets_eos))

    def write(self, documents: Ragged, spans: Spans, out: Path) -> Spans:
        """Write the edited documents into `out`, and return the spans at their new positions."""
        offsets = np.asarray(documents.offsets)
        opened, closed = (_NOWHERE if mask is None else np.flatnonzero(mask) for mask in (self.gets_bos, self.gets_eos))
        order = np.argsort(np.r_[2 * opened, 2 * closed + 1])  # by document, and within one its BOS first
        places = np.r_[offsets[opened], offsets[closed + 1]][order]
        tokens = np.repeat([self.bos, self.eos], [len(opened), len(closed)])[order]
        added = np.cumsum(np.bincount(np.r_[opened, closed], minlength=len(documents)))
        dtype = np.promote_types(documents.values.dtype, np.min_scalar_type(max(self.bos, self.eos)))
        with RaggedWriter(out, dtype) as writer:
            for start in range(0, len(documents.values) + 1, BLOCK):
                block = documents.read(start, start + BLOCK).astype(dtype)
                gone, new = (slice(*np.searchsorted(some, [start, start + BLOCK])) for some in (self.removed, places))
                shifted = places[new] - start - np.searchsorted(self.removed[gone], places[new])
                writer.write(np.insert(np.delete(block, self.removed[gone] - start), shifted, tokens[new]))
            writer.write(_NOWHERE, offsets[1:] - np.searchsorted(self.removed, offsets[1:]) + added - writer.size)

        if documents.folder and (documents.folder / "context.npy").exists():  # the tokens before each passage's target
            context = np.load(documents.folder / "context.npy")
            np.save(out / "context.npy", context - np.isin(offsets[:-1], self.removed))

        def mover(side: Any) -> Callable[[np.ndarray], np.ndarray]:
            return lambda at: at - np.searchsorted(self.removed, at) + np.searchsorted(places, at, side)

        return spans.moved(mover("right"), mover("left"))

    def by_stretch(self, bounds: np.ndarray) -> list["Edit"]:
        """The edit of a single document, as one for each stretch of it between these bounds."""
        edits = [
            Edit(self.removed[(start <= self.removed) & (self.removed < stop)] - start, bos=self.bos, eos=self.eos)
            for start, stop in pairwise(bounds)
        ]
        edits[0] = replace(edits[0], gets_bos=self.gets_bos)
        edits[-1] = replace(edits[-1], gets_eos=self.gets_eos)
        return edits


@dataclass(frozen=True)
class Edges:
    """What the documents of the train branch start and end with."""

    place: str  # of the BOS
    bos: int | None
    eos: int | None  # if each is to end with it

    def __bool__(self) -> bool:
        return self.place != "tokenizer" or self.eos is not None

    def edit_of(self, ids: Ragged, spell: Callable[[int], bytes]) -> Edit:
        edit = Edit(_NOWHERE, bos=self.bos or 0, eos=self.eos or 0)
        if self.place == "document":
            edit = replace(edit, gets_bos=(ids.lengths > 0) & ~has_at(ids, 0, self.bos))
        elif self.place != "tokenizer":
            edit = replace(edit, removed=opening_bos(ids, self.bos))
        return edit if self.eos is None else replace(edit, gets_eos=lacks_eos(ids, self.eos, spell))


def remove(positions: np.ndarray, spans: Spans, data: Path) -> Spans:
    """Take the ids at these positions out of the documents in `data`, and return the spans at their new positions."""
    if len(positions):
        spans = Edit(positions).write(Ragged.open(data), spans, data.with_name("edited"))
        shutil.copytree(data.with_name("edited"), data, copy_function=shutil.move, dirs_exist_ok=True)
        data.with_name("edited").rmdir()
    return spans


def bos_token(specials: dict[str, Any]) -> int:
    token = specials["eos"] if specials["bos"] is None else specials["bos"]
    if token is None:
        raise UserError("The tokenizer has neither a BOS nor an EOS token to put before the text. Use bos=none.")
    return token


def has_at(documents: Ragged, place: int, token: int | None) -> np.ndarray:
    """Whether each document has this token at this place. A negative place counts from the document's end."""
    offsets = np.asarray(documents.offsets)
    found = documents.lengths > (place if place >= 0 else -place - 1)
    positions = (offsets[:-1] if place >= 0 else offsets[1:])[found] + place
    found[found] = documents.values[positions] == token
    return found


def repeats(documents: Ragged, before: list[int], after: list[int]) -> np.ndarray:
    """The positions of the BOS and EOS that a tokenizer added to documents whose text has them already."""
    offsets, has_text = np.asarray(documents.offsets), documents.lengths > len(before) + len(after)
    first = offsets[:-1][has_text & has_at(documents, len(before), before[0])] if before else _NOWHERE
    last = offsets[1:][has_text & has_at(documents, -len(after) - 1, after[-1])] - 1 if after else _NOWHERE
    return np.union1d(first, last)


def opening_bos(documents: Ragged, bos: int | None) -> np.ndarray:
    """The position of each BOS that opens a document."""
    return np.asarray(documents.offsets[:-1])[has_at(documents, 0, bos)]


def lacks_eos(documents: Ragged, eos: int, spell: Callable[[int], bytes] | None = None) -> np.ndarray:
    """Whether each document lacks a final EOS. With `spell`, white space may follow the EOS, as in chat templates."""
    is_ended, nearly = has_at(documents, -1, eos), has_at(documents, -2, eos)
    if spell and nearly.any():
        last = documents.values[np.asarray(documents.offsets[1:])[nearly] - 1]
        is_ended[nearly] |= np.isin(last, [token for token in np.unique(last).tolist() if not spell(token).strip()])
    return ~is_ended
