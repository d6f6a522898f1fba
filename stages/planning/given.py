"""What a request is given besides its keys: objects in memory, and the paths that a project's own stages make."""

import os
import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from stages.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Objects:
    tokenizer: Tokenizer | None = None
    tokenizer_context: int | None = None  # its `model_max_length`, which stands in for the context of an unnamed model
    tokenizer_name: str = ""  # the hub id or folder that it was loaded from
    tokenizer_is_slow: bool = False  # it is a slow tokenizer of transformers 4
    model: Any = None
    reference: Any = None
    has_text: bool = False  # whether a dataset is in memory
    call: str | None = None  # the call as Python text, shown where no command could repeat it


@dataclass(frozen=True)
class Made:
    """The outputs of the user's own stages in dvc.yaml, as absolute paths."""

    outputs: tuple[str, ...] = ()
    awaited: tuple[str, ...] = ()  # those whose stages may not have run yet, so they must not be opened

    def has(self, name: str | None) -> bool:
        return _overlapping(name, self.outputs) is not None

    def awaits(self, name: str | None) -> str | None:
        """The path, from the working directory, that a stage which reads `name` must depend on. Else None."""
        return _overlapping(name, self.awaited)


def overlap(first: str | Path, second: str | Path) -> bool:
    """Whether the paths are the same, or one lies in the other."""
    return Path(first).is_relative_to(second) or Path(second).is_relative_to(first)


def _overlapping(name: str | None, outputs: tuple[str, ...]) -> str | None:
    """A name's path up to any wildcard, if that is one of the outputs, lies in one or holds one."""
    if not name or not outputs:
        return None
    parts = Path(os.path.abspath(os.path.expanduser(name))).parts
    path = Path(*takewhile(lambda part: not re.search(r"[*?[{]", part), parts))
    is_made = any(overlap(path, output) for output in outputs)
    return Path(os.path.relpath(path)).as_posix() if is_made else None
