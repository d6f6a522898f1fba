"""A slow tokenizer of transformers 4: its rules for added tokens, leading spaces, BOS and EOS, and its encoder."""

import base64
import json
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from stages.tokens.encoder import FrozenEncoder
from stages.tokens.shards import CutFinder, Shard
from stages.tokens.slow.model import SPACE_MARK, SentencePieceModel
from stages.util.executor import Arrays
from stages.util.ragged import Ragged

MARK = '{"sentencepiece": '  # how a frozen backend of this kind begins
WORTH_CUTTING = 1 << 15  # characters from which finding the distinct words saves time
_CANDIDATE = re.compile(rb"[0-9A-Za-z] ")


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
        """A pattern that matches the added tokens, preferring the longest."""
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.added, key=len, reverse=True)))})")


@lru_cache(maxsize=4)
def rules_of(backend_json: str) -> SlowRules:
    """The process's one copy of this tokenizer's rules, since loading them is slow."""
    values = json.loads(backend_json)
    return SlowRules(SentencePieceModel(base64.b64decode(values.pop("sentencepiece"))), **values)


class SlowEncoder(FrozenEncoder):
    @cached_property
    def rules(self) -> SlowRules:
        return rules_of(self._backend_json)

    @property
    def can_cut(self) -> bool:
        """If not legacy, a stretch that starts with a space follows the unknown token, which must not merge with it."""
        rules = self.rules
        return rules.model.can_cut and (rules.legacy or bool(rules.model.ends_word[rules.unk_token.encode()[-1]]))

    def first(self, data: bytes, start: int, stop: int) -> int | None:
        """The first space after a letter or digit, where no piece and no added token spans the two or ends between."""
        added = "".join(f"{content} " for content in self.rules.added).encode()
        for match in _CANDIDATE.finditer(data, start - 1, stop):
            if self.rules.model.ends_word[match[0][0]] and match[0] not in added:
                return match.start() + 1
        return None

    @property
    def cutter(self) -> CutFinder:
        return self

    def max_tokens(self, byte_lengths: np.ndarray) -> np.ndarray:
        """A token takes at least one byte, or is a space that was put before the text or after an added token."""
        if not self.rules.model.can_cut:
            return super().max_tokens(byte_lengths)
        factor = 2 if any(len(content.encode()) == 1 for content in self.rules.added) else 1
        return factor * np.asarray(byte_lengths, np.int64) + 1 + sum(map(len, self.added_ids()))

    def added_ids(self) -> tuple[list[int], list[int]]:
        return (self.rules.before, self.rules.after) if self._add_special_tokens else ([], [])

    def special_tokens(self) -> dict[int, str]:
        if self._specials_as_text:
            return {}
        return {token["id"]: token["content"] for token in self.rules.added_tokens if token["special"]}

    def encode_shard(self, documents: Ragged, shard: Shard) -> Arrays:
        rules, (before, after) = self.rules, self.added_ids()
        offsets = np.asarray(documents.offsets[shard.first : shard.last + 1]).tolist()
        data = documents.read(shard.start, shard.stop).tobytes()
        continues = shard.start > offsets[0]  # the first document began in an earlier shard
        edges = [shard.start, *offsets[1:]]
        if shard.stop > offsets[-1]:  # the last document goes on in the next shard
            edges.append(shard.stop)

        stretches: list[str] = []
        inserted: list[tuple[int, int]] = []  # the number of stretches before a token, and its id
        spelt: list[int] = []
        ends = []  # for each document that ends here, the numbers of stretches and of inserted tokens up to its end
        for index, (start, stop) in enumerate(pairwise(edges)):
            is_start = index > 0 or not continues
            text = data[start - shard.start : stop - shard.start].decode()
            texts, tokens = rules.split(text, is_start=is_start, specials_as_text=self._specials_as_text)
            if is_start:
                inserted += [(len(stretches), token) for token in before]
            inserted += enumerate(tokens, len(stretches) + 1)
            stretches += texts
            spelt += tokens
            if index < len(offsets) - 1:
                inserted += [(len(stretches), token) for token in after]
                ends.append((len(stretches), len(inserted)))

        encoded = self._encode_stretches(stretches, continues)
        places, token_ids = np.array(inserted, np.int64).reshape(-1, 2).T
        stretch_counts, token_counts = np.array(ends, np.int64).reshape(-1, 2).T
        specials = self.special_tokens()
        return {
            "ids": np.insert(encoded.values.astype(self.dtype), encoded.offsets[places], token_ids),
            "ends": encoded.offsets[stretch_counts] + token_counts,
            "specials": np.array([token for token in spelt if token in specials], self.dtype),
        }

    def _encode_stretches(self, stretches: list[str], continues: bool) -> Ragged:
        """With `continues`, the first stretch is the rest of one that was cut, and so gets no dummy prefix."""
        model = self.rules.model
        if self.can_cut and (continues or sum(map(len, stretches)) >= WORTH_CUTTING):
            texts = [f" {text}" if text and model.has_dummy_prefix else text for text in stretches]
            if continues:
                texts[0] = stretches[0]
            return model.encode_by_words(texts, self._workers)
        if self.rules.legacy:
            return model.encode(stretches, self._workers)

        # A model may strip a leading space. transformers prevents that by putting the unknown token's text in front.
        guard = self.rules.unk_token
        guards = [guard if text.startswith((" ", SPACE_MARK)) else "" for text in stretches]
        encoded = model.encode([start + text for start, text in zip(guards, stretches, strict=True)], self._workers)
        length = len(model.processor.encode(guard))
        return Ragged.of((encoded[index][length if start else 0 :] for index, start in enumerate(guards)), np.uint32)
