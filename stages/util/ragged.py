"""Documents as one flat array with 64-bit offsets: UTF-8 bytes for text, ids for tokens.

On disk that is two ordinary `.npy` files in a folder, `values.npy` and `offsets.npy`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Self


@dataclass(frozen=True)
class Ragged:
    """Document `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray
    folder: Path | None = None  # set when the arrays are read-only maps of files

    @classmethod
    def open(cls, folder: Path) -> Self:
        values, offsets = (np.load(folder / name, mmap_mode="r") for name in ("values.npy", "offsets.npy"))
        return cls(values, offsets, folder)

    @classmethod
    def of(cls, documents: Iterable[Sequence[int] | np.ndarray], dtype: DTypeLike = np.int64) -> Self:
        arrays = [np.asarray(document, dtype) for document in documents]
        offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int64)
        return cls(np.concatenate([np.empty(0, dtype), *arrays]), offsets)

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> Self:
        encoded = [text.encode() for text in texts]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)], dtype=np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the folder's path, so that another process maps the files itself."""
        return (Ragged.open, (self.folder,)) if self.folder else (Ragged, (self.values, self.offsets))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def text(self, index: int) -> str:
        return self[index].tobytes().decode()

    def read(self, start: int, stop: int) -> np.ndarray:
        """`values[start:stop]`. It bypasses the memory map, so that a pass over a large file keeps memory flat."""
        if not isinstance(self.values, np.memmap) or self.folder is None:
            return self.values[start:stop]
        count = max(min(stop, len(self.values)) - start, 0)
        position = self.values.offset + int(start) * self.values.itemsize
        return np.fromfile(self.folder / "values.npy", self.values.dtype, count, offset=position)


class RaggedWriter:
    """Streams documents into a folder that `Ragged.open` reads. A document may arrive in any number of pieces."""

    def __init__(self, folder: Path, dtype: DTypeLike) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.dtype = np.dtype(dtype)
        self.size = 0  # values written
        self.documents = 0  # documents ended
        self._values = (folder / "values.npy").open("wb")
        self._offsets = (folder / "offsets.npy").open("wb")
        self._write_headers()
        self._offsets.write(np.zeros(1, np.int64).data)

    def write(self, values: np.ndarray | bytes, ends: Sequence[int] | np.ndarray = ()) -> None:
        """Append `values`, and end a document at each of `ends`, which count from the start of these values."""
        array = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else values
        self._values.write(np.ascontiguousarray(array, self.dtype).data)
        self._offsets.write((np.asarray(ends, np.int64) + self.size).data)
        self.size += len(array)
        self.documents += len(ends)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._values, self._offsets:
            if error is None:
                self._write_headers()

    def _write_headers(self) -> None:
        _write_header(self._values, self.dtype, self.size)
        _write_header(self._offsets, np.dtype(np.int64), self.documents + 1)


def _write_header(file: BinaryIO, dtype: np.dtype, count: int) -> None:
    # NumPy pads the header so that the count can grow in place.
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": (count,)})
