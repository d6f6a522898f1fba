"""A serialized `tokenizers` backend. Its vocabulary is parsed only on demand, since that is slow."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

_MODEL = ',"model":{'  # the last key of a backend; quotes inside tokens are escaped, so no token can imitate it


def compact_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class Backend:
    """The JSON of `Tokenizer.to_str()`: a small `head` of rules and added tokens, then the large model.

    Padding and truncation are dropped, because they only record the options of the tokenizer's last call.
    """

    def __init__(self, text: str) -> None:
        position = text.rindex(_MODEL)
        self.head: dict[str, Any] = json.loads(text[:position] + "}") | {"truncation": None, "padding": None}
        self._model = text[position + len(_MODEL) - 1 : -1]
        self._vocab_start = self._model.index(',"vocab":') + len(',"vocab":')
        self.model: dict[str, Any] = json.loads(self._model[: self._vocab_start] + "null}")  # its options only
        self.added: list[dict[str, Any]] = self.head["added_tokens"]
        self.normalizers = list(_steps(self.head["normalizer"], "normalizers"))
        self.pre_tokenizers = list(_steps(self.head["pre_tokenizer"], "pretokenizers"))
        self.decoders = list(_steps(self.head["decoder"], "decoders"))
        self.byte_level = any(step["type"] == "ByteLevel" for step in self.normalizers + self.pre_tokenizers)

    def to_json(self, more_vocab: dict[str, int] | None = None, **changes: object) -> str:
        """The backend with some keys of its head changed, and more entries in its model's vocabulary."""
        model = self._model
        if more_vocab:
            model = f"{model[: self._vocab_start]}{compact_json(more_vocab)[:-1]},{model[self._vocab_start + 1 :]}"
        return f'{compact_json(self.head | changes)[:-1]},"model":{model}}}'

    @cached_property
    def vocab_json(self) -> str:
        following = {"BPE": ',"merges":[', "WordLevel": ',"unk_token":"', "Unigram": ',"byte_fallback":'}
        return self._model[self._vocab_start : self._model.rindex(following.get(self.model["type"], "}"))]

    @cached_property
    def vocab(self) -> dict[str, int]:
        """The model's own tokens."""
        entries = json.loads(self.vocab_json)
        return entries if isinstance(entries, dict) else {token: index for index, (token, _) in enumerate(entries)}

    @cached_property
    def rules(self) -> Tokenizer:
        """The real normalizer, pre-tokenizer and post-processor, around a model of one token."""
        model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
        return Tokenizer.from_str(compact_json(self.head | {"added_tokens": [], "model": model}))

    @cached_property
    def added_ids(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before and after each document."""
        encoding = self.rules.post_process(Tokenizer(self.rules.model).encode("a"))
        mask = encoding.special_tokens_mask
        return encoding.ids[: mask.index(0)], encoding.ids[len(mask) - mask[::-1].index(0) :]

    def normalize(self, text: str) -> str:
        return self.rules.normalizer.normalize_str(text) if self.normalizers else text

    @cached_property
    def plain_bpe(self) -> bool:
        """Whether the model is BPE that treats a word's ends like its middle, and has no randomness."""
        extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
        return self.model["type"] == "BPE" and not any(self.model[name] for name in extras)

    @cached_property
    def has_single_digits(self) -> bool:
        """Whether digits are split off one by one before GPT-2's rule, and no longer token holds one, as in SmolLM2."""
        if [step["type"] for step in self.pre_tokenizers] != ["Digits", "ByteLevel"]:
            return False
        digits, words = self.pre_tokenizers
        if not (digits["individual_digits"] and words["use_regex"]) or words["add_prefix_space"]:
            return False
        return not re.search("[0-9]", "".join(token for token in self.vocab if len(token) > 1))

    @cached_property
    def falls_back_to_bytes(self) -> bool:
        """Whether every unknown character becomes byte tokens, which merge with nothing."""
        found = re.findall("<0x[0-9A-F]{2}>", self.vocab_json) if self.model.get("byte_fallback") else []
        return len(found) == 256 and all(token in self.vocab for token in found)


def _steps(component: dict[str, Any] | None, key: str) -> Iterator[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        for step in component[key]:
            yield from _steps(step, key)
    elif component:
        yield component


def byte_characters() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary: itself if it prints, else a spare one."""
    spare = map(chr, range(256, 512))
    return [chr(byte) if chr(byte).isprintable() and byte != 32 else next(spare) for byte in range(256)]
