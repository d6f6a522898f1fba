"""Where a tokenizer comes from: a hub id or a folder, an object in memory, or a GGUF file's description of one."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers, processors

from stages.messages import UserError
from stages.tokens.frozen import FILES, CannotFreeze, Frozen, chat_of, describe_python_tokenizer, freeze, freeze_backend
from stages.tokens.loading import fetch_optional_files, load_tokenizer, restore_dropped_steps
from stages.tokens.slow.freezing import freeze_fast, freeze_slow
from stages.tokens.slow.saved import SavedTokenizer
from stages.tokens.tokenizer import PythonTokenizer, Tokenizer, from_frozen
from stages.util.gguf_file import Gguf
from stages.util.libraries import check_reads_gguf, has_slow_tokenizers
from stages.util.worker import Process

NAME_THE_ORIGINAL = "Name the model that it was made from with tokenizer=."
# By `tokenizer.ggml.pre`: those that split off each digit, which transformers does not rebuild, and those that
# llama.cpp gives a BOS when the file does not say.
_SPLIT_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_ADD_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "tekken", "lfm2")
_SPECIALS = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}


@dataclass(frozen=True)
class NamedTokenizer:
    name: str
    commit: str | None
    trust_remote_code: bool
    key: Any  # identifies its files and the libraries that load them
    slow_tokenizer: bool = False
    tokenizer_json: bool = False
    no_legacy: bool = False
    rebuilt_tokenizer: bool = False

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
            if not (self.rebuilt_tokenizer or self.slow_tokenizer or has_slow_tokenizers()):
                restore_dropped_steps(tokenizer, SavedTokenizer(self.name, self.commit).json("tokenizer.json"))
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


@dataclass(frozen=True)
class FrozenTokenizer:
    """A tokenizer that was frozen on another machine."""

    read: Callable[[str], str]  # one of its files

    def freeze(self) -> Frozen:
        return Frozen({name: self.read(name) for name in FILES})

    def open(self, folder: Path) -> Tokenizer:
        return from_frozen(Frozen.open(folder))


@dataclass(frozen=True)
class GgufTokenizer:
    file: Gguf
    process = Process.WITH_TORCH

    @property
    def added_bos(self) -> int | None:
        """The token that llama.cpp puts before a text, if it puts any."""
        usually_adds_bos = self._setting("model") == "llama" or self._setting("pre") in _ADD_BOS
        return self._setting("bos_token_id") if self._setting("add_bos_token", usually_adds_bos) else None

    def freeze(self) -> Frozen:
        backend = self._convert()
        if self._setting("pre") in _SPLIT_DIGITS:
            words = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])
        ids = {name: self._setting(f"{key}_token_id") for name, key in _SPECIALS.items()}
        ids = {name: index if index in range(backend.get_vocab_size()) else None for name, index in ids.items()}
        if self.added_bos is not None and ids["bos"] is not None:
            backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[("bos", ids["bos"])])
        else:
            backend.post_processor = processors.TemplateProcessing("$A")
        named = {f"{name}_token": backend.id_to_token(index) for name, index in ids.items() if index is not None}
        return freeze_backend(backend, ids, False, chat_of(self.file.metadata.get("tokenizer.chat_template"), named))

    def open(self, folder: Path) -> Tokenizer:
        return from_frozen(Frozen.open(folder))

    def _convert(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        check_reads_gguf(NAME_THE_ORIGINAL)
        path = self.file.paths[0]
        try:
            with tempfile.TemporaryDirectory() as empty:  # files that lie beside it are not its own
                return PreTrainedTokenizerFast.from_pretrained(empty, gguf_file=str(path)).backend_tokenizer
        except Exception as error:  # transformers raises many kinds
            raise UserError(
                f"Cannot rebuild a tokenizer from {path}, of the architecture {self.file.architecture!r}: {error}\n"
                f"{NAME_THE_ORIGINAL}"
            ) from error

    def _setting(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(f"tokenizer.ggml.{key}", default)


TokenizerSource = NamedTokenizer | MemoryTokenizer | FrozenTokenizer | GgufTokenizer
