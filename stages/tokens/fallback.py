"""Finds the text that falls back to `tokenizers`, because the fast engine is not known to encode it correctly."""

import re
import unicodedata
from typing import Any

import numpy as np

from stages.tokens.backend import Backend

_UNSEEN, _SAFE, _UNSAFE = 0, 1, 2
_BLOCK = 1 << 18  # bytes scanned at once, to stay in the processor's cache


class FallbackFinder:
    def __init__(self, backend: Backend, specials_as_text: bool, missing_bytes: set[int]) -> None:
        self._composes = any(step["type"] == "NFC" for step in backend.normalizers)
        self._missing_bytes = missing_bytes
        self._verdicts = np.zeros(0x110000, np.uint8)
        tokens = _unsafe_tokens(backend, specials_as_text)
        self._tokens = re.compile(b"|".join(re.escape(token.encode()) for token in tokens)) if tokens else None

    def is_safe(self, character: str) -> bool:
        """Whether the engines class this character alike, whichever versions of Unicode they were built with."""
        category = unicodedata.category(character)
        if not self._missing_bytes.isdisjoint(character.encode(errors="ignore")):
            return False
        if category[0] == "C":
            return character in "\t\n\r\xad\u200b\u200c\u200d\u200e\u200f\ufeff"
        if self._composes and (category[0] == "M" or not unicodedata.is_normalized("NFC", character)):
            return False
        old_category = unicodedata.ucd_3_2_0.category(character)
        # Old tables do not know a newer symbol, such as an emoji, but agree that it is no letter, digit or space.
        is_newer_symbol = category[0] in "SP" and old_category == "Cn"
        return category == old_category or is_newer_symbol

    def find(self, data: bytes) -> np.ndarray:
        """The sorted byte positions of the characters and added tokens that need the fallback."""
        token_positions = [match.start() for match in self._tokens.finditer(data)] if self._tokens else []
        found = [np.array(token_positions, np.int64)]
        array = np.frombuffer(data, np.uint8)
        start = 0
        while start < len(data):
            stop = start + _BLOCK
            while stop < len(data) and data[stop] & 0xC0 == 0x80:
                stop += 1
            found.append(start + self._characters(array[start:stop]))
            start = stop
        return np.sort(np.concatenate(found))

    def _characters(self, block: np.ndarray) -> np.ndarray:
        positions = np.flatnonzero(block - np.uint8(32) > 94)  # all but printable ASCII
        unusual = block[positions]
        points = np.frombuffer(unusual.tobytes().decode().encode("utf-32-le"), "<u4")
        verdicts = self._verdicts[points]
        if not verdicts.all():
            for point in set(points[verdicts == _UNSEEN].tolist()):
                self._verdicts[point] = _SAFE if self.is_safe(chr(point)) else _UNSAFE
            verdicts = self._verdicts[points]
        return positions[unusual & 0xC0 != 0x80][verdicts == _UNSAFE]


def _unsafe_tokens(backend: Backend, specials_as_text: bool) -> list[str]:
    """Added tokens for which `tokenizers` does more than take the leftmost, longest match."""
    # Tokens that are matched before normalizing, or skipped as plain text, hide any others that they overlap.
    hiding = [token for token in backend.added if not token["normalized"] or (specials_as_text and token["special"])]
    live = [token for token in backend.added if not (specials_as_text and token["special"])]
    hidden_by = {character for token in hiding for character in token["content"]}
    skipped = {character for token in hiding if specials_as_text and token["special"] for character in token["content"]}

    def is_unsafe(token: dict[str, Any]) -> bool:
        flagged = token["lstrip"] or token["rstrip"] or token["single_word"]
        rewritten = token["normalized"] and backend.normalize(token["content"]) != token["content"]
        hiding_characters = hidden_by if token["normalized"] else skipped
        return flagged or rewritten or not hiding_characters.isdisjoint(token["content"])

    return [token["content"] for token in live if is_unsafe(token)]
