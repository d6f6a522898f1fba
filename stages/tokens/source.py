"""Where a tokenizer comes from: a hub id or folder, or an object in memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.libraries import has_slow_tokenizers
from stages.messages import UserError
from stages.tokens.from_gguf import GgufTokenizer
from stages.tokens.frozen import CannotFreeze, Frozen, describe_python_tokenizer, freeze
from stages.tokens.loading import fetch_optional_files, load_tokenizer
from stages.tokens.slow.freezing import freeze_fast, freeze_slow
from stages.tokens.slow.saved import SavedTokenizer
from stages.tokens.tokenizer import PythonTokenizer, Tokenizer, from_frozen
from stages.worker import Process


@dataclass(frozen=True)
class NamedTokenizer:
    name: str
    commit: str | None
    trust_remote_code: bool
    key: Any  # identifies its files and the libraries that load them
    slow_tokenizer: bool = False
    tokenizer_json: bool = False
    no_legacy: bool = False

    @property
    def process(self) -> Process:
        return Process.WITH_TORCH if self.trust_remote_code else Process.WITHOUT_TORCH

    def freeze(self) -> Frozen:
        if self.slow_tokenizer or self.tokenizer_json:
            saved = SavedTokenizer(self.name, self.commit, self._options)
            try:
                return freeze_slow(saved) if self.slow_tokenizer else freeze_fast(saved)
            except CannotFreeze as reason:
                if not has_slow_tokenizers():
                    key = "slow_tokenizer" if self.slow_tokenizer else "tokenizer_json"
                    raise UserError(
                        f"{reason} Its ids under transformers 4 can therefore be had only with that version "
                        f"installed. To take the installed version's, set {key}=false."
                    ) from None
        tokenizer = self.load()
        try:
            return freeze(tokenizer)
        except CannotFreeze:
            return describe_python_tokenizer(tokenizer, [self.key, "slow"] if self.slow_tokenizer else self.key)

    def open(self, folder: Path) -> Tokenizer:
        """The tokenizer, from the folder in which the tokenizer stage saved it."""
        frozen = Frozen.open(folder)
        if frozen.options["kind"] == "python":
            return PythonTokenizer(frozen, self.load, self.process)
        return from_frozen(frozen)

    def load(self) -> Any:
        if self.commit:
            fetch_optional_files(self.name, self.commit)
        return load_tokenizer(self.name, self.commit, self.trust_remote_code, **self._options)

    @property
    def _options(self) -> dict[str, bool]:
        """The arguments of `from_pretrained` that these settings stand for."""
        return {"use_fast": not self.slow_tokenizer} | ({"legacy": False} if self.no_legacy else {})


@dataclass(frozen=True)
class MemoryTokenizer:
    tokenizer: Tokenizer

    def freeze(self) -> Frozen:
        return self.tokenizer.frozen

    def open(self, folder: Path) -> Tokenizer:
        return self.tokenizer

    def load(self) -> Any:
        """The caller's object, for a tokenizer that cannot be frozen."""
        assert isinstance(self.tokenizer, PythonTokenizer)
        return self.tokenizer.load()


TokenizerSource = NamedTokenizer | MemoryTokenizer | GgufTokenizer
