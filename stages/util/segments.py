"""Documents in several files, so that a corpus can grow by one file.

`data/segments.json` lists the segments in order. Each is `data/segments/MD5.npy`: its values, and then its offsets, as
two arrays that `np.save` wrote one after the other. `open_documents` shows them as one `Ragged`.
"""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from stages.util.files import read_json
from stages.util.ragged import Ragged

INDEX, FOLDER = "segments.json", "segments"
_HEADER = 128  # bytes before an array's numbers


class Segment(NamedTuple):
    md5: str
    documents: int
    size: int  # the number of values
    dtype: str

    @property
    def name(self) -> str:
        """The path within `data/`."""
        return f"{FOLDER}/{self.md5}.npy"


def pack(folder: Path) -> Path:
    """Make one file of the two that a `RaggedWriter` wrote into this folder, and return it."""
    values, offsets = folder / "values.npy", folder / "offsets.npy"
    with values.open("ab") as packed, offsets.open("rb") as source:
        shutil.copyfileobj(source, packed)
    offsets.unlink()
    return values


@dataclass(frozen=True)
class Segments:
    data: Path
    segments: list[Segment]
    separator: str | None = None  # if set, all the stored documents are one, with this text between them

    @classmethod
    def open(cls, data: Path) -> "Segments | None":
        """None if the folder holds its documents in `values.npy`."""
        if not (data / INDEX).exists():
            return None
        index = read_json(data / INDEX)
        return cls(data, [Segment(*entry) for entry in index["segments"]], index["separator"])

    def save(self) -> None:
        """Write the list. The segments' files are put in place by the caller."""
        self.data.mkdir(parents=True, exist_ok=True)
        (self.data / INDEX).write_bytes(json.dumps({"separator": self.separator, "segments": self.segments}).encode())

    def each(self) -> list["Segments"]:
        """Each segment alone, with its documents apart."""
        return [Segments(self.data, [segment]) for segment in self.segments]

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each segment starts among the values, and then where the last ends. A separator counts as values."""
        between = len((self.separator or "").encode())
        starts = np.cumsum([0, *(one.size + between * one.documents for one in self.segments)])
        starts[-1] -= between
        return starts

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    @property
    def first_rows(self) -> list[int]:
        """The number of each segment's first stored document."""
        return list(accumulate((segment.documents for segment in self.segments), initial=0))[:-1]

    @property
    def count(self) -> int:
        """The number of documents."""
        return sum(segment.documents for segment in self.segments) if self.separator is None else 1

    def documents(self) -> Ragged:
        if self.separator is None:
            ends = (self.offsets_in(index)[1:] + start for index, start in enumerate(self.starts[:-1]))
            offsets = np.concatenate([np.zeros(1, np.int64), *ends])
        else:
            offsets = np.array([0, self.size])
        return Ragged(cast(np.ndarray, _JoinedText(self) if self.separator else _Values(self)), offsets)

    def values_in(self, index: int, start: int, stop: int) -> np.ndarray:
        """No file stays open or mapped, since there may be more segments than a process can open."""
        dtype = np.dtype(self.segments[index].dtype)
        return self._read(index, dtype, stop - start, _HEADER + start * dtype.itemsize)

    def offsets_in(self, index: int) -> np.ndarray:
        segment = self.segments[index]
        position = 2 * _HEADER + segment.size * np.dtype(segment.dtype).itemsize
        return self._read(index, np.dtype(np.int64), segment.documents + 1, position)

    def _read(self, index: int, dtype: np.dtype, count: int, position: int) -> np.ndarray:
        array = np.empty(count, dtype)
        with open(f"{self.data}/{self.segments[index].name}", "rb") as file:
            file.seek(position)
            if file.readinto(array.data) < array.nbytes:
                raise OSError(f"{file.name} is cut short.")
        return array


def open_documents(data: Path) -> Ragged:
    """The documents of a stage's `data/` folder, in either layout."""
    segments = Segments.open(data)
    return segments.documents() if segments else Ragged.open(data)


class _Array(NDArrayOperatorsMixin, ABC):
    """A one-dimensional array whose values are read when it is indexed. Any other use of it reads them all."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self.dtype = np.result_type(*{segment.dtype for segment in segments.segments})
        self.shape, self.ndim, self.size = (segments.size,), 1, segments.size
        self.nbytes = self.size * self.dtype.itemsize

    @abstractmethod
    def _read_in(self, index: int, start: int, stop: int) -> np.ndarray:
        """Values of one segment, counted from its start."""

    def __len__(self) -> int:
        return self._segments.size

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(one[:] if isinstance(one, _Array) else one for one in inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self[start : start + _TAKEN] for start in range(0, len(self), _TAKEN))

    def __getitem__(self, where: Any) -> Any:
        if not isinstance(where, slice):
            return self._take(np.asarray(where))[()]
        start, stop, step = where.indices(len(self))
        if step != 1:
            return self._take(np.arange(start, stop, step))
        starts, pieces = self._segments.starts, []
        while start < stop:
            index = int(starts.searchsorted(start, "right")) - 1
            first, end = int(starts[index]), min(int(starts[index + 1]), stop)
            pieces.append(self._read_in(index, start - first, end - first))
            start = end
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, self.dtype), *pieces])

    def _take(self, positions: np.ndarray) -> np.ndarray:
        if positions.dtype == bool and positions.shape == self.shape:
            positions = np.flatnonzero(positions)
        if positions.size and not (
            positions.dtype.kind in "iu" and -len(self) <= positions.min() <= positions.max() < len(self)
        ):
            raise IndexError(f"An index must be a slice, or whole numbers below {len(self)}.")
        wanted, inverse = np.unique(np.where(positions < 0, positions + len(self), positions), return_inverse=True)
        groups = np.split(wanted, np.flatnonzero(np.diff(wanted // _TAKEN)) + 1) if len(wanted) else []
        found = (self[group[0] : group[-1] + 1][group - group[0]] for group in groups)
        return np.concatenate([np.empty(0, self.dtype), *found])[inverse].reshape(positions.shape)


_TAKEN = 1 << 20  # values that are read at once to pick some of them


class _Values(_Array):
    def _read_in(self, index: int, start: int, stop: int) -> np.ndarray:
        return self._segments.values_in(index, start, stop).astype(self.dtype, copy=False)


class _JoinedText(_Array):
    """The stored rows with the separator after each, so that joined text is not stored a second time."""

    def _read_in(self, index: int, start: int, stop: int) -> np.ndarray:
        separator = np.frombuffer(str(self._segments.separator).encode(), np.uint8)
        offsets = self._segments.offsets_in(index)
        row_ends = offsets[1:] + np.arange(len(offsets) - 1) * len(separator)
        first, last = row_ends.searchsorted([start - len(separator) + 1, stop])
        places = (row_ends[first:last, None] + np.arange(len(separator))).ravel() - start
        is_inside = (places >= 0) & (places < stop - start)
        text, is_stored = np.empty(stop - start, np.uint8), np.ones(stop - start, bool)
        text[places[is_inside]], is_stored[places[is_inside]] = np.tile(separator, last - first)[is_inside], False
        stored_start = int(start - first * len(separator) - (places < 0).sum())
        text[is_stored] = self._segments.values_in(index, stored_start, stored_start + len(text) - is_inside.sum())
        return text
