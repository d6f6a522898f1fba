"""Where a tokenizer comes from: a hub id or folder, or an object in memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.tokens.frozen import CannotFreeze, Frozen, describe_python_tokenizer
from stages.tokens.loading import freeze_named, load_tokenizer
from stages.tokens.tokenizer import PythonTokenizer, Tokenizer


@dataclass(frozen=True)
class NamedTokenizer:
    name: str
    commit: str | None
    trust_remote_code: bool
    key: Any  # identifies its files and the libraries that load them

    def freeze(self) -> Frozen:
        try:
            return freeze_named(self.name, self.commit, self.trust_remote_code)
        except CannotFreeze:
            return describe_python_tokenizer(self._load(), self.key)

    def open(self, folder: Path) -> Tokenizer:
        """The tokenizer, from the folder in which the tokenizer stage saved it."""
        frozen = Frozen.open(folder)
        if frozen.options["kind"] == "python":
            return PythonTokenizer(frozen, self._load)
        return Tokenizer(frozen)

    def _load(self) -> Any:
        return load_tokenizer(self.name, self.commit, self.trust_remote_code)


@dataclass(frozen=True)
class MemoryTokenizer:
    tokenizer: Tokenizer

    def freeze(self) -> Frozen:
        return self.tokenizer.frozen

    def open(self, folder: Path) -> Tokenizer:
        return self.tokenizer


TokenizerSource = NamedTokenizer | MemoryTokenizer
