"""Finds the 13-grams of an evaluation text in a corpus, which is read block by block."""

from typing import Any

import numpy as np

from stages.util.ragged import Ragged
from stages.windows.grams import GRAM, gram_hashes, is_varied

MAX_SHARING = 10  # a 13-gram that more questions or conversations share is their template, or a solved example
BLOCK = 1 << 20  # tokens of the corpus at a time
# Every 13-gram holds a 6-gram that starts at a multiple of 8, so only the text around such a 6-gram is searched.
_STEP = 8
_SHORT = GRAM + 1 - _STEP
_TABLE_BITS = 23


class TextGrams:
    """The 13-grams that lie within a document of the text, and that the check of calibration samples counts."""

    def __init__(self, text: Ragged, questions: np.ndarray | None = None) -> None:
        """`questions` has the question of each choice, or numbers the conversations. Their template is left out."""
        ids = np.asarray(text.values)
        starts = np.flatnonzero(is_varied(ids))
        starts = starts[_document_of(text, starts) == _document_of(text, starts + GRAM - 1)]
        hashes = gram_hashes(ids)[starts]
        self.questions = None if questions is None else questions[_document_of(text, starts)]
        if self.questions is not None:
            is_own = _are_outside_the_template(starts, hashes, self.questions)
            starts, hashes, self.questions = starts[is_own], hashes[is_own], self.questions[is_own]
        self._hashes, firsts, self._distinct = np.unique(hashes, return_index=True, return_inverse=True)
        self._firsts, self._size = starts[firsts], len(ids)  # where each distinct one is first in the text
        self._short = np.unique(gram_hashes(ids, _SHORT))
        self._table = np.zeros(1 << _TABLE_BITS, bool)
        self._table[self._short >> np.uint64(64 - _TABLE_BITS)] = True

    def __len__(self) -> int:
        return len(self._distinct)

    def search(self, corpus: Ragged) -> dict[str, Any]:
        """JSON of what the corpus holds.

        `found` has the start and stop of each run of the text's 13-grams. `rows` has each row that holds any: its
        number, how many it holds, the tokens of its longest run, and where that run starts in the text.
        """
        rows: dict[int, list[int]] = {}
        is_found, run = np.zeros(self._size + 1, bool), (-1, 0, 0)  # the last run's stop, length and start in the text
        for start in range(0, len(corpus.values) if len(self) else 0, BLOCK):
            places, in_text = self.matches(corpus.read(start, start + BLOCK + GRAM - 1))
            row = _document_of(corpus, start + places)
            inside = row == _document_of(corpus, start + places + GRAM - 1)
            places, in_text, row = start + places[inside], in_text[inside], row[inside]
            is_found[in_text] = True
            firsts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
            each = (row[firsts], places[firsts], np.diff(firsts, append=len(places)), in_text[firsts])
            for number, place, length, first in zip(*(column.tolist() for column in each), strict=True):
                run = (place + length, run[1] + length, run[2]) if place == run[0] else (place + length, length, first)
                entry = rows.setdefault(number, [number, 0, 0, 0])
                entry[1] += length
                entry[2:] = max(entry[2:], [run[1] + GRAM - 1, run[2]])
        found = np.flatnonzero(np.diff(is_found, prepend=False)).reshape(-1, 2)
        return {"rows": list(rows.values()), "found": found.tolist()} if rows else {}

    def matches(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where a 13-gram of the text starts among these ids, and where it starts in the text."""
        padded = np.pad(ids, (0, -len(ids) % _STEP)).reshape(-1, _STEP)
        short = gram_hashes(padded[:, :_SHORT], _SHORT)[:, 0]
        likely = np.flatnonzero(self._table[short >> np.uint64(64 - _TABLE_BITS)])
        likely = likely[_find(short[likely], self._short) >= 0]
        steps = np.unique(np.r_[likely - 1, likely, likely + 1].clip(0))
        places = (steps[:, None] * _STEP + np.arange(_STEP)).ravel()
        places = places[places < len(ids)]
        found = _find(gram_hashes(ids[places]), self._hashes)
        starts = np.flatnonzero((found >= 0) & (places[GRAM - 1 :] - places[: len(found)] == GRAM - 1))
        return places[starts], self._firsts[found[starts]]

    def are_found(self, runs: list[list[int]]) -> np.ndarray:
        """For each 13-gram of the text, whether it is among these runs from `search`."""
        is_found = np.zeros(self._size, bool)
        for start, stop in runs:
            is_found[start:stop] = True
        return is_found[self._firsts][self._distinct]


def _are_outside_the_template(starts: np.ndarray, hashes: np.ndarray, questions: np.ndarray) -> np.ndarray:
    """For each 13-gram, whether it has no token of one that many questions share, or most of a few."""
    pairs = np.unique(np.stack([hashes, questions.astype(np.uint64)], 1), axis=0)
    distinct, counts = np.unique(pairs[:, 0], return_counts=True)
    shared = starts[np.isin(hashes, distinct[counts > np.clip(len(np.unique(questions)) // 2, 1, MAX_SHARING)])]
    return shared.searchsorted(starts - GRAM, "right") == shared.searchsorted(starts + GRAM)


def _document_of(documents: Ragged, places: np.ndarray) -> np.ndarray:
    return np.searchsorted(documents.offsets, places, "right") - 1


def _find(hashes: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The index of each hash in the sorted `among`, or -1."""
    places = np.searchsorted(among, hashes)
    return np.where(among.take(places, mode="clip") == hashes, places, -1)
