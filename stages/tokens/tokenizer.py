"""The one interface through which stages use a tokenizer, whether a backend, SentencePiece, Python or text8's."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from stages.messages import warn
from stages.tokens import text8
from stages.tokens.backend import Backend
from stages.tokens.decoder import Decoder, backend_decoder, python_decoder
from stages.tokens.encoder import BackendEncoder, Encoder, PythonEncoder
from stages.tokens.frozen import CannotFreeze, Frozen, describe_python_tokenizer, freeze
from stages.tokens.mistral import MistralCommon, is_mistral_common
from stages.tokens.slow.encoder import SlowEncoder, rules_of
from stages.tokens.slow.freezing import freeze_slow_object
from stages.util.files import md5_of
from stages.util.worker import Process

_PROBE = "The quick brown fox, 1984."


class Tokenizer:
    """A tokenizer whose ids are decided by a frozen `tokenizers` backend. The other kinds are subclasses."""

    def __init__(self, frozen: Frozen) -> None:
        self.frozen = frozen

    @property
    def vocab_size(self) -> int:
        return self.frozen.options["vocab_size"]

    @cached_property
    def digest(self) -> str:
        """A short name that two tokenizers share only if they give the same ids."""
        suffix = "split_special_tokens" if self.frozen.options["as_text"] else ""
        return md5_of((self.frozen.backend + suffix).encode())[:12]

    def encoder(
        self, *, add_special_tokens: bool = True, specials_as_text: bool = False, workers: int | None = None
    ) -> Encoder:
        as_text = specials_as_text or self.frozen.options["as_text"]
        return BackendEncoder(self.frozen.backend, self.vocab_size, add_special_tokens, as_text, workers)

    def decoder(self) -> Decoder:
        return backend_decoder(self.frozen.backend)

    def vocabulary(self) -> dict[int, str]:
        """The tokens by id, without added ones, which fine-tuned models rename and extend."""
        backend = Backend(self.frozen.backend)
        added = {token["id"] for token in backend.added}
        return {index: token for token, index in backend.vocab.items() if index not in added}


class SentencePieceTokenizer(Tokenizer):
    """A slow tokenizer of transformers 4, such as Llama's."""

    def encoder(
        self, *, add_special_tokens: bool = True, specials_as_text: bool = False, workers: int | None = None
    ) -> Encoder:
        as_text = specials_as_text or self.frozen.options["as_text"]
        return SlowEncoder(self.frozen.backend, self.vocab_size, add_special_tokens, as_text, workers)

    def decoder(self) -> Decoder:
        rules = rules_of(self.frozen.backend)
        return Decoder(rules.spell, rules.before, rules.after, rules.adds_space)

    def vocabulary(self) -> dict[int, str]:
        return rules_of(self.frozen.backend).vocabulary()


class PythonTokenizer(Tokenizer):
    """A tokenizer that runs Python code of its own. It is loaded when a stage first has text or ids for it."""

    def __init__(self, frozen: Frozen, load: Callable[[], Any], process: Process = Process.CALLER) -> None:
        super().__init__(frozen)
        self.load, self.process = load, process

    @cached_property
    def _loaded(self) -> Any:
        tokenizer = self.load()
        return MistralCommon(tokenizer) if is_mistral_common(tokenizer) else tokenizer

    def encoder(
        self, *, add_special_tokens: bool = True, specials_as_text: bool = False, workers: int | None = None
    ) -> Encoder:
        warn(
            f"{type(self._loaded).__name__} runs Python code of its own, so it is called on each whole document, on "
            "one core. That is far slower than a tokenizer that can be frozen."
        )
        return PythonEncoder(self._loaded, add_special_tokens, specials_as_text)

    def decoder(self) -> Decoder:
        return python_decoder(self._loaded)


class Text8Tokenizer(Tokenizer):
    """text8's 27 symbols, which need no model."""

    digest = "text8"

    def __init__(self) -> None:
        specials = {"pad": text8.PAD, "eos": None, "as_text": False, "vocab_size": len(text8.SYMBOLS)}
        super().__init__(Frozen.of("text8", '{"encoding": "text8"}', specials, chat={}))

    def encoder(
        self, *, add_special_tokens: bool = True, specials_as_text: bool = False, workers: int | None = None
    ) -> Encoder:
        return text8.Text8Encoder()

    def decoder(self) -> Decoder:
        return Decoder(lambda token_id: text8.SYMBOLS[token_id : token_id + 1])


def from_frozen(frozen: Frozen) -> Tokenizer:
    """The tokenizer of files that decide its ids alone."""
    return SentencePieceTokenizer(frozen) if frozen.options["kind"] == "sentencepiece" else Tokenizer(frozen)


def as_tokenizer(tokenizer: Any) -> Tokenizer:
    """Wrap a transformers tokenizer, as it is now."""
    for attempt in (freeze, freeze_slow_object):
        with suppress(CannotFreeze):
            return from_frozen(attempt(tokenizer))
    description = {"class": type(tokenizer).__name__, "probe": [int(i) for i in tokenizer(_PROBE)["input_ids"]]}
    # The description only names the tokenizer in a report. The random id keeps it from ever giving a cache hit.
    frozen = describe_python_tokenizer(tokenizer, description, instance=uuid.uuid4().hex)
    return PythonTokenizer(frozen, lambda: tokenizer)
