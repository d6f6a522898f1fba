"""Freezes a tokenizer as transformers 4 built it, slow or fast, from its files or from a slow object."""

import copy
import hashlib
import json
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from stages.messages import UserError
from stages.tokens.backend import byte_characters
from stages.tokens.cuts import QWEN2_PATTERN
from stages.tokens.frozen import CannotFreeze, Frozen, chat_of, freeze_backend
from stages.tokens.slow.encoder import SlowRules
from stages.tokens.slow.model import SentencePieceModel, without_dummy_prefix
from stages.tokens.slow.saved import SavedTokenizer

_SENTENCEPIECE = ("Llama", "Gemma")
_BYTE_LEVEL = ("GPT2", "CodeGen", "Qwen2")
_ONLY_FAST = ("GPTNeoX", "Bloom", "Cohere", "TokenizersBackend")
_BOS_BY_CONFIG = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")  # their fast classes overrule tokenizer.json
_OPTIONS = ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens", "chat_template")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_frozen: WeakKeyDictionary[Any, tuple[object, Frozen]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Parts:
    """All of a tokenizer but its vocabulary."""

    family: str
    options: dict[str, Any]
    named: dict[str, Any]  # as in `special_tokens_map`
    added: list[dict[str, Any]]

    @classmethod
    def of(cls, saved: SavedTokenizer, vocabulary: dict[str, int]) -> "_Parts":
        return cls(saved.family, saved.options, saved.named_tokens, saved.added_tokens(vocabulary))

    def id_of(self, name: str) -> int | None:
        return next((token["id"] for token in self.added if token["content"] == self.named.get(f"{name}_token")), None)

    def added_id(self, name: str) -> list[int]:
        """The BOS or EOS that is put on each text, if one is."""
        index = self.id_of(name)
        return [index] if index is not None and self.options.get(f"add_{name}_token") else []

    @property
    def chat(self) -> dict[str, Any]:
        return chat_of(self.options.get("chat_template"), self.named)


def freeze_slow(saved: SavedTokenizer) -> Frozen:
    """The tokenizer that `use_fast=False` gave. For a model that has no slow one, that is the fast one."""
    if saved.has_own_code:
        raise CannotFreeze(f"The slow tokenizer of {saved.name} is code of its own.")
    if saved.class_name.endswith("Fast") or saved.family in _ONLY_FAST:
        if saved.family == "TokenizersBackend" and saved.json("tokenizer.json").get("model", {}).get("byte_fallback"):
            raise _lacks_slow_files(saved, "a tokenizer_config.json from transformers 4")
        return freeze_fast(saved)
    if saved.family in _SENTENCEPIECE:
        path = saved.path("tokenizer.model")
        if path is None:
            raise _lacks_slow_files(saved, "tokenizer.model")
        model = SentencePieceModel(path.read_bytes())
        vocabulary = {piece: index for index, piece in enumerate(model.pieces)}
        return _sentencepiece(_Parts.of(saved, vocabulary), model.content, len(model.pieces))
    if saved.family in _BYTE_LEVEL:
        vocabulary, merges = _vocabulary_and_merges(saved)
        return _byte_level(_Parts.of(saved, vocabulary), vocabulary, merges)
    raise CannotFreeze(f"The slow {saved.class_name or 'tokenizer'} of {saved.name} is not one that is restated here.")


def freeze_fast(saved: SavedTokenizer) -> Frozen:
    """The model's tokenizer.json as it is. transformers 5 rebuilds parts of it from the tokenizer's class."""
    path = saved.path("tokenizer.json")
    if path is None and saved.family in _BYTE_LEVEL and not saved.has_own_code:
        vocabulary, merges = _vocabulary_and_merges(saved)
        return _byte_level(_Parts.of(saved, vocabulary), vocabulary, merges)
    if path is None or saved.has_own_code:
        raise CannotFreeze(f"{saved.name} has no tokenizer.json that alone decides its ids.")
    try:
        backend = Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"The installed `tokenizers` cannot read the tokenizer.json of {saved.name}: {error}") from None
    parts = _Parts.of(saved, backend.get_vocab())
    if parts.family in _BOS_BY_CONFIG:
        backend.post_processor = _post_processor(parts)
    return _frozen_backend(parts, backend, parts.added)


def freeze_slow_object(tokenizer: Any) -> Frozen:
    """A slow tokenizer of transformers 4, as it is now. A subclass may do anything, so it is not frozen."""
    kind = type(tokenizer)
    family = kind.__name__.removesuffix("Tokenizer")
    is_unchanged = kind.__module__.startswith("transformers.models.") and not any(
        callable(getattr(kind, name, None)) for name in vars(tokenizer)
    )
    is_sentencepiece = family in _SENTENCEPIECE and hasattr(tokenizer, "sp_model") and not tokenizer.sp_model_kwargs
    if not is_unchanged or not (is_sentencepiece or (family in _BYTE_LEVEL and hasattr(tokenizer, "bpe_ranks"))):
        raise CannotFreeze(f"{kind.__name__} runs Python code of its own.")
    added = [
        {"id": index, "content": token.content} | {flag: getattr(token, flag) for flag in _FLAGS}
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
    ]
    options = {name: getattr(tokenizer, name, None) for name in _OPTIONS}
    parts = _Parts(family, options, tokenizer.special_tokens_map, added)
    if is_sentencepiece:
        state = (parts, tokenizer.sp_model.serialized_model_proto(), tokenizer.sp_model.get_piece_size())
        if tokenizer not in _frozen or _frozen[tokenizer][0] != state:
            _frozen[tokenizer] = copy.deepcopy(state), _sentencepiece(*state, _adds_space(tokenizer.sp_model))
        return _frozen[tokenizer][1]
    return _byte_level(parts, tokenizer.encoder, sorted(tokenizer.bpe_ranks, key=tokenizer.bpe_ranks.get))


def _adds_space(processor: Any) -> bool:
    return "".join(processor.encode("a", out_type=str)).startswith("▁")


def _sentencepiece(parts: _Parts, content: bytes, size: int, adds_space: bool = True) -> Frozen:
    """Freeze a SentencePiece tokenizer. Without `adds_space`, the model adds no space already and needs no editing."""
    if any(token["single_word"] for token in parts.added):
        raise CannotFreeze("An added token of the slow tokenizer matches whole words only.")
    legacy = parts.family != "Llama" or parts.options.get("legacy") in (None, True)
    named = [value for value in parts.named.values() if isinstance(value, str)]
    rules = SlowRules(
        SentencePieceModel(content if legacy or not adds_space else without_dummy_prefix(content)),
        [{key: token[key] for key in ("id", "content", "lstrip", "rstrip", "special")} for token in parts.added],
        legacy=legacy,
        add_prefix_space=not legacy and bool(parts.options.get("add_prefix_space")),
        named_tokens=sorted({*named, *parts.named.get("additional_special_tokens", [])}),
        unk_token=parts.named.get("unk_token", "None"),
        before=parts.added_id("bos"),
        after=parts.added_id("eos"),
    )
    specials: dict[str, Any] = {name: parts.id_of(name) for name in ("bos", "eos", "pad", "unk")}
    specials |= {
        "adds_bos": bool(rules.before),
        "adds_eos": bool(rules.after),
        "as_text": bool(parts.options.get("split_special_tokens")),
        "vocab_size": max([size, *(token["id"] + 1 for token in parts.added)]),
        "vocab_digest": hashlib.sha256(rules.model.content).hexdigest(),
    }
    return Frozen.of("sentencepiece", rules.to_json(), specials, parts.chat)


def _byte_level(parts: _Parts, vocabulary: dict[str, int], merges: list[Any]) -> Frozen:
    """Freeze a slow byte-level tokenizer, which is the same BPE as in `tokenizers` after one fixed pattern."""
    flagged = any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in parts.added)
    if flagged or (parts.options.get("add_prefix_space") and parts.family != "Qwen2"):
        raise CannotFreeze("The slow tokenizer adds or strips spaces in a way that `tokenizers` does not.")
    unknown = parts.named.get("unk_token")
    lacks_bytes = not vocabulary.keys() >= set(byte_characters())
    options = {"unk_token": unknown} if lacks_bytes and unknown in vocabulary else {}
    backend = Tokenizer(models.BPE(vocabulary, list(map(tuple, merges)), **options))
    backend.decoder = decoders.ByteLevel()
    if parts.family == "Qwen2":
        backend.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(QWEN2_PATTERN), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.post_processor = _post_processor(parts, with_eos=False)
    # A slow tokenizer matches all added tokens in one pass, after normalizing.
    return _frozen_backend(parts, backend, [token | {"normalized": True} for token in parts.added])


def _vocabulary_and_merges(saved: SavedTokenizer) -> tuple[dict[str, int], list[list[str]]]:
    """Read the vocabulary and the merges, from tokenizer.json if transformers 5 saved nothing else."""
    if path := saved.path("merges.txt"):
        lines = path.read_text("utf-8").split("\n")
        if saved.family == "Qwen2":
            lines = [line for line in lines if line.strip() and not line.startswith("#version:")]
        else:
            lines = lines[1:-1]
        return saved.json("vocab.json"), [line.split() for line in lines]
    model = saved.json("tokenizer.json").get("model")
    if model is None:
        raise _lacks_slow_files(saved, "vocab.json and merges.txt")
    return model["vocab"], [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]


def _post_processor(parts: _Parts, with_eos: bool = True) -> Any:
    before = [("bos", index) for index in parts.added_id("bos")]
    after = [("eos", index) for index in parts.added_id("eos") if with_eos]
    template = [*dict(before), "$A", *dict(after)]
    return processors.TemplateProcessing(single=" ".join(template), special_tokens=before + after)


def _frozen_backend(parts: _Parts, backend: Tokenizer, added: list[dict[str, Any]]) -> Frozen:
    backend.add_tokens([AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS}) for token in added])
    if moved := [token["content"] for token in added if backend.token_to_id(token["content"]) != token["id"]]:
        raise CannotFreeze(f"The id of the added token {json.dumps(moved[0])} does not follow the vocabulary's.")
    special_ids = {name: parts.id_of(name) for name in ("bos", "eos", "pad", "unk")}
    return freeze_backend(backend, special_ids, bool(parts.options.get("split_special_tokens")), parts.chat)


def _lacks_slow_files(saved: SavedTokenizer, files: str) -> UserError:
    return UserError(
        f"The slow tokenizer needs {files}, which {saved.name} lacks. Name the model that it was made from with "
        "tokenizer=, or set slow_tokenizer=false."
    )
