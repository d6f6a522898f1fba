"""A tokenizer saved as JSON. Its name is left out, so models that tokenize alike share their cached tokens."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from typing_extensions import Self

from stages.messages import UserError
from stages.tokens.backend import Backend, compact_json
from stages.tokens.mistral import is_mistral_common

FILES = ("backend.json", "options.json", "specials.json", "chat.json")
_MODEL_OPTIONS = ["dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk"]
_MODEL_OPTIONS += ["byte_fallback", "ignore_merges", "max_input_chars_per_word"]
# Code Llama's override of encoding only serves its infilling marker, which a corpus should not trigger. Those of the
# byte-level classes in transformers 4 only refuse text that was split into words.
_HARMLESS_CLASSES = {"PreTrainedTokenizerBase", "PreTrainedTokenizerFast", "TokenizersBackend", "CodeLlamaTokenizer"}
_HARMLESS_CLASSES |= {
    f"{family}TokenizerFast" for family in ("CodeLlama", "GPT2", "Bloom", "CodeGen", "Cohere", "Roberta")
}
_frozen: WeakKeyDictionary[Any, tuple[object, "Frozen"]] = WeakKeyDictionary()


class CannotFreeze(UserError):
    """The tokenizer runs Python code of its own, so it has to be loaded and called."""


class Frozen:
    """A tokenizer's four files, in memory or in a folder. Each is read on first use, so a stage needs only its own."""

    def __init__(self, files: dict[str, str] | Path) -> None:
        self._files = files

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder)

    @classmethod
    def of(cls, kind: str, backend: str, specials: dict[str, Any], chat: dict[str, Any], **options: Any) -> Self:
        options |= {"kind": kind, "as_text": specials["as_text"], "vocab_size": specials["vocab_size"]}
        files = {"specials.json": specials, "chat.json": chat, "options.json": options}
        return cls({"backend.json": backend} | {name: json.dumps(files[name], sort_keys=True) for name in files})

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in FILES:
            (folder / name).write_bytes(self._read(name).encode())

    def in_memory(self) -> Self:
        """A copy that outlives its folder."""
        return type(self)({name: self._read(name) for name in FILES})

    @cached_property
    def key(self) -> str:
        """A digest of all four files."""
        return hashlib.sha256("".join(map(self._read, FILES)).encode()).hexdigest()

    @cached_property
    def ids_key(self) -> str:
        """A digest of the two files that decide the ids."""
        return hashlib.sha256((self._read("backend.json") + self._read("options.json")).encode()).hexdigest()

    @cached_property
    def backend(self) -> str:
        return self._read("backend.json")

    @cached_property
    def options(self) -> dict[str, Any]:
        """What encoding needs besides the backend: `kind`, `as_text` and `vocab_size`."""
        return json.loads(self._read("options.json"))

    @cached_property
    def specials(self) -> dict[str, Any]:
        return json.loads(self._read("specials.json"))

    @cached_property
    def chat(self) -> dict[str, Any]:
        return json.loads(self._read("chat.json"))

    def _read(self, name: str) -> str:
        if isinstance(self._files, Path):
            return (self._files / name).read_bytes().decode()
        return self._files[name]


def freeze(tokenizer: Any) -> Frozen:
    """Save the tokenizer's current state. The result is cached until the tokenizer changes."""
    state = _state(tokenizer)
    if state is None:
        raise CannotFreeze(f"{type(tokenizer).__name__} has no `tokenizers` backend that alone decides its ids.")
    if tokenizer not in _frozen or _frozen[tokenizer][0] != state:
        special_ids = {name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk")}
        as_text = bool(tokenizer.split_special_tokens)
        _frozen[tokenizer] = state, freeze_backend(tokenizer.backend_tokenizer, special_ids, as_text, _chat(tokenizer))
    return _frozen[tokenizer][1]


def freeze_backend(live: Any, special_ids: dict[str, Any], as_text: bool, chat: dict[str, Any]) -> Frozen:
    """`live` is a `tokenizers.Tokenizer`."""
    backend = Backend(live.to_str())
    before, after = backend.added_ids
    specials = special_ids | _vocabulary_facts(live, backend) | {"as_text": as_text}
    specials |= {"adds_bos": before[:1] == [special_ids["bos"]], "adds_eos": after[-1:] == [special_ids["eos"]]}
    return Frozen.of("backend", backend.to_json(), specials, chat)


def chat_of(template: Any, special_tokens: dict[str, Any]) -> dict[str, Any]:
    """The content of chat.json. A tokenizer may hold several templates, by name."""
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    for_tools = {}
    if isinstance(template, dict):
        for_tools = {"tool_use": template["tool_use"]} if "tool_use" in template else {}
        template = template.get("default")
    return {"template": template, "tokens": special_tokens} | for_tools if template else {}


def describe_python_tokenizer(tokenizer: Any, description: Any, **options: str) -> Frozen:
    """The special ids and chat template of a tokenizer that cannot be frozen.

    `description` takes the place of the backend, so later stages rerun when it or `options` change.
    """
    specials: dict[str, Any] = {name: getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad")}
    adds_bos = list(tokenizer("a")["input_ids"][:1]) == [specials["bos"]]
    specials |= {"adds_bos": adds_bos, "as_text": False, "vocab_size": len(tokenizer)}
    backend, chat = json.dumps(description, sort_keys=True), _chat(tokenizer)
    if is_mistral_common(tokenizer):
        chat = {"mistral_common": [description, options]}  # its code takes the place of a template
    return Frozen.of("python", backend, specials, chat, **options)


def _state(tokenizer: Any) -> object | None:
    """Everything that can change in a live tokenizer, short of serializing its model; None if it cannot be frozen."""
    live = getattr(tokenizer, "backend_tokenizer", None)
    if live is None or _overrides_encoding(type(tokenizer)):
        return None
    try:
        components = (live.normalizer, live.pre_tokenizer, live.post_processor, live.decoder)
        rules = [None if component is None else component.__getstate__() for component in components]
    except Exception:  # `tokenizers` raises nothing narrower for a component written in Python
        return None
    size = live.get_vocab_size(with_added_tokens=False)
    return (
        id(live),
        rules,
        [type(live.model), size, *(getattr(live.model, name, None) for name in _MODEL_OPTIONS)],
        [live.id_to_token(index) for index in range(0, size, size // 64 + 1)],
        {index: token.__getstate__() for index, token in live.get_added_tokens_decoder().items()},
        tokenizer.special_tokens_map,
        tokenizer.split_special_tokens,
        str(tokenizer.chat_template),
    )


def _overrides_encoding(kind: type) -> bool:
    other_classes = [base for base in kind.__mro__ if base.__name__ not in _HARMLESS_CLASSES]
    return any("__call__" in vars(base) or "_encode_plus" in vars(base) for base in other_classes)


def _vocabulary_facts(live: Any, backend: Backend) -> dict[str, Any]:
    before, after = backend.added_ids
    extra = {token["content"]: token["id"] for token in backend.added}
    extra = {text: index for text, index in extra.items() if live.model.token_to_id(text) is None}
    vocab = f"{backend.vocab_json[:-1]},{compact_json(extra)[1:]}" if extra else backend.vocab_json
    # A vocabulary is written in the order of its ids, which may have gaps.
    last_entry = backend.vocab_json.rpartition(":")[2].rstrip("}")
    last_id = int(last_entry) if last_entry and backend.model["type"] != "Unigram" else 0
    highest = max(live.get_vocab_size(with_added_tokens=False) - 1, last_id, *extra.values(), *before, *after)
    return {"vocab_size": highest + 1, "vocab_digest": hashlib.sha256(vocab.encode()).hexdigest()}


def _chat(tokenizer: Any) -> dict[str, Any]:
    return chat_of(getattr(tokenizer, "chat_template", None), getattr(tokenizer, "special_tokens_map", {}))
