"""The parts of a request from Python that are objects in the caller's memory, and not names."""

from dataclasses import dataclass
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
