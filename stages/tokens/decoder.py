"""Ids back to the text that they stand for: to show it, and to count the bytes and words that a plan scores."""

import codecs
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from stages.tokens.backend import Backend, byte_characters
from stages.windows.plan import Plan

_SPACES = [chr(point).encode() for point in range(0x3001) if chr(point).isspace()]  # where `str.split` splits
_WIDE_SPACE = re.compile(b"|".join(space for space in _SPACES if len(space) > 1))
_IS_SPACE = np.isin(np.arange(256), [space[0] for space in _SPACES if len(space) == 1])
_BYTES = {character: bytes([byte]) for byte, character in enumerate(byte_characters())}
_BLOCK = 1 << 19  # tokens spelt out at once
_MARGIN = 4  # tokens on either side of a block, enough to hold a whole character


class Decoder:
    """Turns ids into bytes, leaving out what the tokenizer added to each document: BOS, EOS or a leading space."""

    def __init__(
        self,
        spell: Callable[[int], bytes],
        before: Sequence[int] = (),
        after: Sequence[int] = (),
        adds_space: bool = False,
    ) -> None:
        """`spell` gives a token's bytes in the middle of a text. `before` and `after` are added to each document."""
        self.spell = cache(spell)
        self._before, self._after = list(before), list(after)
        self._adds_space = adds_space

    def with_special_tokens(self) -> "Decoder":
        """A decoder that spells BOS and EOS out."""
        return Decoder(self.spell, adds_space=self._adds_space)

    def pieces(self, ids: Sequence[int] | np.ndarray) -> list[str]:
        """Each token's text. A character that is split over several goes to the last of them."""
        ids = np.asarray(ids, np.int64)
        starts = np.empty(0, np.int64) if self._before else np.zeros(1, np.int64)
        spelt, _ = self._spell_out(ids, starts, exact=False)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(piece, index == len(ids)) for index, piece in enumerate(spelt, 1)]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return "".join(self.pieces(ids))

    def measure(self, ids: np.ndarray, plan: Plan, offsets: np.ndarray | None = None) -> np.ndarray:
        """The bytes and words that each window scores, `[windows, 2]`. A word counts where it starts.

        Without the documents' `offsets`, a document is taken to start at each BOS or EOS that the tokenizer adds.
        """
        bounds = np.stack([plan.start + plan.score_from, plan.start + plan.length])
        starts = np.zeros(1, np.int64) if offsets is None else np.asarray(offsets)
        totals, counted = np.zeros((*bounds.shape, 2), np.int64), np.zeros(2, np.int64)
        end = int(bounds.max(initial=0))
        for start in range(int(bounds.min(initial=end)), end, _BLOCK):
            origin, stop = max(start - _MARGIN, 0), min(start + _BLOCK, end)
            block = np.asarray(ids[origin : stop + _MARGIN], np.int64)
            counts = _count(*self._spell_out(block, starts - origin, exact=offsets is not None))
            running = counted + np.cumsum(counts[start - origin : stop - origin], axis=0)
            inside = (bounds > start) & (bounds <= stop)
            totals[inside], counted = running[bounds[inside] - start - 1], running[-1]
        return totals[1] - totals[0]

    def _spell_out(self, ids: np.ndarray, offsets: np.ndarray, exact: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each token's bytes, and whether it starts a document.

        With `exact`, `offsets` lists every document, so a BOS or EOS anywhere else was spelt in the text.
        """
        distinct, inverse = np.unique(ids, return_inverse=True)
        spelt = np.array([self.spell(token_id) for token_id in distinct.tolist()], object)[inverse]

        def at(positions: np.ndarray) -> np.ndarray:
            return np.isin(np.arange(len(ids)), positions)

        is_before, is_after = np.isin(ids, self._before), np.isin(ids, self._after)
        if exact:
            is_before &= at(offsets[:, None] + np.arange(len(self._before)))
            is_after &= at(offsets[:, None] - 1 - np.arange(len(self._after)))
        added = is_before | is_after
        opens = at(offsets) | at(np.flatnonzero(added) + 1)
        spelt[added] = b""
        if self._adds_space:
            for position in np.flatnonzero(opens):
                spelt[position] = spelt[position].removeprefix(b" ")
        return spelt, opens


def backend_decoder(backend_json: str) -> Decoder:
    backend = Backend(backend_json)
    tokens = {token_id: token for token, token_id in backend.vocab.items()}
    added = {token["id"]: token["content"].encode() for token in backend.added}

    def spell(token_id: int) -> bytes:
        if token_id in added:
            return added[token_id]
        return _spell(backend, tokens.get(token_id, ""))

    before, after = backend.added_ids
    return Decoder(spell, before, after, _adds_space(backend))


def python_decoder(tokenizer: Any) -> Decoder:
    """A decoder for a Python tokenizer.

    Each token is decoded after another, since a text's first may lose its space.
    """
    first = tokenizer("a", add_special_tokens=False)["input_ids"]

    def spell(token_id: int) -> bytes:
        return tokenizer.decode([*first, token_id])[len(tokenizer.decode(first)) :].encode()

    return Decoder(spell, before=tokenizer("")["input_ids"])


def _count(spelt: np.ndarray, opens: np.ndarray) -> np.ndarray:
    """For each token, its bytes and the words that start in it."""
    edges = np.cumsum([0, *map(len, spelt)])
    text = _WIDE_SPACE.sub(lambda match: b" " * len(match[0]), b"".join(spelt))
    is_space = _IS_SPACE[np.frombuffer(text, np.uint8)]
    may_start = np.append(True, is_space)
    may_start[edges[:-1][opens]] = True
    words = np.searchsorted(np.flatnonzero(may_start[:-1] & ~is_space), edges)
    return np.stack([np.diff(edges), np.diff(words)], axis=1)


def _spell(backend: Backend, token: str) -> bytes:
    """A token's bytes in the middle of a text."""
    if backend.byte_level:
        suffix = backend.model.get("end_of_word_suffix")
        token = token.replace(suffix, "Ġ") if suffix else token
        return b"".join(_BYTES.get(character, character.encode()) for character in token)
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    if backend.decoders:
        decode = backend.rules.decoder.decode
        return decode(["a", token])[len(decode(["a"])) :].encode()
    return (token.replace("▁", " ") if _has_metaspace(backend) else f" {token}").encode()


def _has_metaspace(backend: Backend) -> bool:
    return any("▁" in step.values() for step in backend.normalizers + backend.pre_tokenizers)


def _adds_space(backend: Backend) -> bool:
    """Whether a document's first token is spelt with a space that the text lacks."""
    if not backend.byte_level and not _has_metaspace(backend):
        return True
    text = backend.normalize("a")
    words = backend.rules.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizers else [(text, None)]
    return not words[0][0].startswith("a")
