"""A plan says which windows of a flat id array are used, and which of their tokens are scored."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

NO_PREFIX = -1


@dataclass(frozen=True)
class Plan:
    """Window `i` is `prefix[i]`, if it has one, followed by `ids[start[i] : start[i] + length[i]]`.

    Its scored tokens are `ids[start[i] + score_from[i] : start[i] + length[i]]`, each predicted from all that precedes
    it in the window. A model is thus given the window without its last token.
    """

    start: np.ndarray
    length: np.ndarray
    score_from: np.ndarray
    prefix: np.ndarray
    group: np.ndarray  # the unit that `limit` and intervals count: the window itself, its document or its passage

    @classmethod
    def of(
        cls,
        start: ArrayLike,
        length: ArrayLike,
        score_from: ArrayLike = 1,
        prefix: ArrayLike = NO_PREFIX,
        group: ArrayLike | None = None,
    ) -> Self:
        """A plan from columns, of which all but `start` may be one value for every window."""
        count = len(np.asarray(start))
        columns = (start, length, score_from, prefix, np.arange(count) if group is None else group)
        return cls(*(np.broadcast_to(np.asarray(column, np.int64), count).copy() for column in columns))

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(*np.load(path, mmap_mode="r"))

    def save(self, path: Path) -> None:
        np.save(path, np.stack([getattr(self, field.name) for field in fields(self)]))

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def first_groups(self, limit: int | None) -> Self:
        """The windows of the first `limit` groups, or of all."""
        return self if limit is None else self[self.group < limit]

    @property
    def scored(self) -> np.ndarray:
        """How many tokens each window scores."""
        return self.length - self.score_from

    def targets(self, ids: np.ndarray) -> np.ndarray:
        """The scored tokens of all the windows, in their order."""
        bounds = zip(self.start + self.score_from, self.start + self.length, strict=True)
        return np.concatenate([ids[first:end] for first, end in bounds])

    def window(self, ids: np.ndarray, index: int) -> np.ndarray:
        """A new int64 array of one window's tokens, prefix included."""
        tokens = np.array(ids[self.start[index] : self.start[index] + self.length[index]], np.int64)
        return tokens if self.prefix[index] == NO_PREFIX else np.insert(tokens, 0, self.prefix[index])


def numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[d]` windows in document `d`: each window's document, and its number within that document."""
    document = np.repeat(np.arange(len(counts)), counts)
    return document, np.arange(len(document)) - (np.cumsum(counts) - counts)[document]


def ceil_divide(values: np.ndarray, divisor: int) -> np.ndarray:
    return (values + divisor - 1) // divisor
