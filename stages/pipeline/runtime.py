"""How a stage runs. Nothing here is in a cache key, so nothing here may change what a stage writes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stages.executor import Executor

DOCUMENT_FILES = ("values.npy", "offsets.npy", "rows.jsonl")


@dataclass(frozen=True)
class Runtime:
    executor: Executor
    device: str | None
    batch_size: int | None
    link: Callable[[Path, Path], None]  # a hard link where possible, and otherwise a copy
    md5: Callable[[Path], str]  # of a finished file; the cache reuses it
    remember_md5: Callable[[Path, str], None]  # of a file that was hashed as it was written

    def link_all(self, source: Path, target: Path) -> None:
        """Put an input's documents into the output unchanged. The cache then stores them once."""
        for name in DOCUMENT_FILES:
            if (source / name).exists():
                self.link(source / name, target / name)
