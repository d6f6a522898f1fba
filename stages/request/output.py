"""A finished result, as it is handed to a caller."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Output:
    """Plain data, so that a memo can hold it."""

    step: str
    path: str
    files: dict[str, str]  # the MD5 of each
    record: str  # the path of its entry in the run-cache
    counts: dict[str, Any]
    warnings: list[str]
    evaluation: dict[str, Any] | None = None  # the `tree` of the evaluation that it holds, and that one's `name`

    @property
    def folder(self) -> Path:
        return Path(self.path)
