"""Says from which file each stored row comes."""

import json
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from stages.util.files import read_json

FILE = "origins.json"


@dataclass(frozen=True)
class Origins:
    rows_per_file: list[list[int]]  # runs: a number of rows that were read, and how many files in a row have it
    held: list[int]  # the rows that are held out, among all that were read
    keeps_held: bool = False  # only those are stored. Otherwise all the others are

    @classmethod
    def load(cls, folder: Path) -> "Origins":
        return cls(**read_json(folder / FILE))

    def save(self, folder: Path) -> None:
        (folder / FILE).write_bytes(json.dumps(vars(self), separators=(",", ":")).encode())

    @property
    def read_per_file(self) -> np.ndarray:
        return np.repeat(*np.array(self.rows_per_file, np.int64).reshape(-1, 2).T)

    @property
    def stored_per_file(self) -> np.ndarray:
        read = self.read_per_file
        held = np.diff(np.searchsorted(self.held, read.cumsum()), prepend=0)
        return held if self.keeps_held else read - held

    def among_read(self, stored: np.ndarray) -> np.ndarray:
        """The numbers that these stored rows had among all that were read."""
        held = np.array(self.held, np.int64)
        return held[stored] if self.keeps_held else stored + (held - np.arange(len(held))).searchsorted(stored, "right")

    def places(self, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The file of each of these stored rows, and the row's number in that file. Both count from 0."""
        rows, starts = self.among_read(stored), np.r_[0, self.read_per_file.cumsum()]
        files = starts.searchsorted(rows, "right") - 1
        return files, rows - starts[files]


def as_runs(counts: list[int]) -> list[list[int]]:
    return [[count, len(list(files))] for count, files in groupby(counts)]
