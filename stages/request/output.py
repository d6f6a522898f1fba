"""A finished result, as it is handed to a caller."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.result.result import Result


@dataclass(frozen=True)
class Output:
    """Without `result` it is plain data, so that a memo can hold it."""

    step: str
    path: str
    files: dict[str, str]  # the MD5 of each
    record: str  # the path of its entry in the run-cache
    counts: dict[str, Any]
    warnings: list[str]
    evaluation: dict[str, Any] | None = None  # the `folder` of the evaluation in it, its `labels`, and `is_kept`
    result: Result | None = None  # that evaluation, once the request has kept it

    @property
    def folder(self) -> Path:
        return Path(self.path)
