"""Labelled ranges of a `data/` folder's values, in bytes or in tokens. The scorer knows nothing of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stages.util.files import json_bytes, read_json

RANGES = ("replies", "conversations", "openings")
_ARRAYS = ("domains", *RANGES)
Move = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Spans:
    """Labelled ranges of a folder's values. Each array is sorted, or None where it does not apply."""

    names: list[str] | None = None  # of the domains
    domains: np.ndarray | None = None  # [start, index into names]: each run of one domain ends where the next starts
    replies: np.ndarray | None = None  # [start, stop] of all that is scored: the assistant's turns, or unmasked ids
    conversations: np.ndarray | None = None  # [start, stop] of each, which may be several documents
    openings: np.ndarray | None = None  # [start, stop] of each BOS that a chat template wrote, if it is to be removed

    @classmethod
    def open(cls, data: Path) -> "Spans":
        arrays = {name: np.load(data / f"{name}.npy") for name in _ARRAYS if (data / f"{name}.npy").exists()}
        return cls(read_json(data / "domains.json") if "domains" in arrays else None, **arrays)

    @classmethod
    def of_rows(cls, starts: np.ndarray, names: list[str], labels: np.ndarray) -> "Spans":
        """Make spans of rows, where `labels` has the domain of each. An empty row gets no span."""
        is_last_there = np.append(np.diff(starts) > 0, True)
        starts, labels = starts[is_last_there], labels[is_last_there]
        changes = np.append(True, np.diff(labels) != 0)
        return cls(names, np.stack([starts[changes], labels[changes]], 1).astype(np.int64))

    def save(self, data: Path) -> None:
        for name in _ARRAYS:
            if getattr(self, name) is not None:
                np.save(data / f"{name}.npy", getattr(self, name))
        if self.names is not None:
            (data / "domains.json").write_bytes(json_bytes(self.names))

    def __bool__(self) -> bool:
        return any(getattr(self, name) is not None for name in _ARRAYS)

    def domain_at(self, positions: np.ndarray) -> np.ndarray:
        if self.domains is None:
            return np.zeros_like(positions)
        return self.domains[np.maximum(np.searchsorted(self.domains[:, 0], positions, "right") - 1, 0), 1]

    def moved(self, start: Move, stop: Move | None = None) -> "Spans":
        """Map every position by `start`, or by `stop` where the position ends a range."""
        moved = self
        if self.domains is not None:
            moved = replace(moved, domains=np.stack([start(self.domains[:, 0]), self.domains[:, 1]], 1))
        for name in RANGES:
            if (ranges := getattr(self, name)) is not None:
                changes: dict[str, Any] = {name: np.stack([start(ranges[:, 0]), (stop or start)(ranges[:, 1])], 1)}
                moved = replace(moved, **changes)
        return moved
