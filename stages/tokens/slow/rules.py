"""What a slow tokenizer of transformers 4 does around SentencePiece: added tokens, leading spaces, BOS and EOS."""

import base64
import json
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from stages.tokens.slow.model import SPACE_MARK, SentencePieceModel

MARK = '{"sentencepiece": '  # how a frozen backend of this kind begins


@dataclass(frozen=True)
class SlowRules:
    model: SentencePieceModel
    added_tokens: list[dict[str, Any]]  # each with its id, content, lstrip, rstrip and special
    legacy: bool  # every stretch between added tokens is a text of its own, with the model's dummy prefix
    add_prefix_space: bool  # if not legacy: one space goes before the whole text
    named_tokens: list[str]  # BOS, EOS and the like
    unk_token: str
    before: list[int]
    after: list[int]

    def to_json(self) -> str:
        rest = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "model"}
        return f'{MARK}"{base64.b64encode(self.model.content).decode()}", {json.dumps(rest, sort_keys=True)[1:]}'

    @cached_property
    def added(self) -> dict[str, dict[str, Any]]:
        return {token["content"]: token for token in self.added_tokens}

    def split(self, text: str, *, is_start: bool, specials_as_text: bool) -> tuple[list[str], list[int]]:
        """The stretches that go to SentencePiece, and the id of the added token between each two of them."""
        if text and not self.legacy:
            text = text.replace(SPACE_MARK, " ")
            if is_start and self.add_prefix_space:
                text = SPACE_MARK + text
        if specials_as_text or not self.added:
            return [text], []
        parts = self._added_pattern.split(text)
        stretches, tokens = parts[::2], [self.added[content] for content in parts[1::2]]
        for index, token in enumerate(tokens):
            if token["lstrip"]:
                stretches[index] = stretches[index].rstrip()
            if token["rstrip"]:
                stretches[index + 1] = stretches[index + 1].lstrip()
        may_drop_space = is_start and not self.legacy and tokens and tokens[0]["content"] in self.named_tokens
        if may_drop_space and stretches[0] in (" ", SPACE_MARK):
            stretches[0] = ""
        return stretches, [token["id"] for token in tokens]

    def vocabulary(self) -> dict[int, str]:
        """The model's own pieces, without those that are added tokens."""
        added = {token["id"] for token in self.added_tokens}
        return {index: piece for index, piece in enumerate(self.model.pieces) if index not in added}

    def spell(self, token_id: int) -> bytes:
        """A token's bytes in the middle of a text."""
        if token_id in self._added_texts:
            return self._added_texts[token_id].encode()
        piece = self.model.pieces[token_id] if token_id < len(self.model.pieces) else ""
        if piece and self.model.processor.is_byte(token_id):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE_MARK, " ").encode()

    @property
    def adds_space(self) -> bool:
        return self.model.has_dummy_prefix if self.legacy else self.add_prefix_space

    @cached_property
    def _added_texts(self) -> dict[int, str]:
        return {token["id"]: token["content"] for token in self.added_tokens}

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        """Of the tokens that begin at one place, the longest wins."""
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.added, key=len, reverse=True)))})")


@lru_cache(maxsize=4)
def rules_of(backend_json: str) -> SlowRules:
    """Loading a model is slow, so all encoders of one tokenizer in a process share it."""
    values = json.loads(backend_json)
    return SlowRules(SentencePieceModel(base64.b64decode(values.pop("sentencepiece"))), **values)
