"""The tokenizer that a GGUF file describes, for when the original's files are not at hand."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers, processors

from stages.gguf_file import Gguf
from stages.libraries import check_reads_gguf
from stages.messages import UserError
from stages.tokens.frozen import Frozen, chat_of, freeze_backend
from stages.tokens.tokenizer import Tokenizer, from_frozen
from stages.worker import Process

NAME_THE_ORIGINAL = "Name the model that it was made from with tokenizer=."
# By `tokenizer.ggml.pre`: those that split off each digit, which transformers does not rebuild, and those that
# llama.cpp gives a BOS when the file does not say.
_SPLIT_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_ADD_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "tekken", "lfm2")
_SPECIALS = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}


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
