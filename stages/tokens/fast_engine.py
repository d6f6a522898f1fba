"""The fast engine: gigatoken, which is tens of times faster than `tokenizers` and is spot-checked against it."""

import re
import threading
import unicodedata
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from stages.tokens.backend import Backend, byte_characters

_PROBES = [
    *("", " ", "\n", "a", " a", "  a", "a ", "a  ", "\na", "▁a ▁ b▁▁c", "'s"),
    "He's sure they'll say we've WON'T, I'M 'quoted' don’t x'sy 'Sx",
    "1 22 333 4444 1234567 3.14 1,000 x86_64 ٣٤٥ ½ ² Ⅷ",
    "a\n\nb \n c\r\n\r\nd\t\te \t\n\n\n f.\n\ng!\n/h" + " " * 37 + "i\xa0j \xa0 k\u2003\u3000l\u2028m \n",
    "camelCaseWord HTTPServer snake_case ==== ...?! (x) [y] {z} <w> @-@ $5 #1 http://a.b/c?d=e&f",
    "naïve café Ångström ß İı ǅ Привет мир γειά שלום مرحبا 你好，世界。こんにちは 한국어 “a” — 🙂👍🏽 👩‍🔬",
    "ab" * 150 + " " + "=" * 200,
]
_EXCERPT = 512  # bytes compared at a time
_FIRST_EXCERPTS = 32
_BYTES_PER_EXCERPT = 1 << 20  # later on, which keeps the checks to a few per cent of the time
_UNSEEN, _SAFE, _UNSAFE = 0, 1, 2
_BLOCK = 1 << 18  # bytes scanned at once, to stay in the processor's cache
_SHORT = 1 << 15  # bytes that are scanned sooner without NumPy, as most drawn documents are
_PRINTABLE = bytes(range(32, 127))
_MAY_END_A_SPACE = np.array([byte > 127 or chr(byte).isspace() for byte in range(256)])


class Disagreement(Exception):
    """The fast engine gave other ids than `tokenizers` on real text, so none of its results may be used."""


class FallbackFinder:
    def __init__(self, backend: Backend, specials_as_text: bool, missing_bytes: set[int]) -> None:
        self._composes = any(step["type"] == "NFC" for step in backend.normalizers)
        self._missing_bytes = missing_bytes
        self._splits_digits = backend.has_single_digits
        self._verdicts = np.zeros(0x110000, np.uint8)
        tokens = _unsafe_tokens(backend, specials_as_text)
        self._tokens = re.compile(b"|".join(re.escape(token.encode()) for token in tokens)) if tokens else None

    def is_safe(self, character: str) -> bool:
        """Whether the engines class this character alike, whichever versions of Unicode they were built with."""
        category = unicodedata.category(character)
        if not self._missing_bytes.isdisjoint(character.encode(errors="ignore")):
            return False
        if self._splits_digits and category[0] == "N" and not character.isascii():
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
        """The sorted byte positions of the characters, digits and added tokens that need the fallback."""
        positions = [match.start() for match in self._tokens.finditer(data)] if self._tokens else []
        if self._splits_digits:
            positions = sorted(positions + _digits_after_two_spaces(data))
        if len(data) <= _SHORT and all(map(self._is_known_safe, set(data.translate(None, _PRINTABLE).decode()))):
            return np.array(positions, np.int64)
        found = [np.array(positions, np.int64)]
        array = np.frombuffer(data, np.uint8)
        start = 0
        while start < len(data):
            stop = start + _BLOCK
            while stop < len(data) and data[stop] & 0xC0 == 0x80:
                stop += 1
            found.append(start + self._characters(array[start:stop]))
            start = stop
        return np.sort(np.concatenate(found))

    def _is_known_safe(self, character: str) -> bool:
        return self._verdicts[ord(character)] == _SAFE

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


class FastEngine:
    def __init__(self, engine: Any, reference: Tokenizer, fallback: FallbackFinder) -> None:
        self._engine = engine
        self._lock = threading.Lock()  # gigatoken takes one call at a time
        self._reference = reference
        self.fallback = fallback
        self._excerpts_due: float = _FIRST_EXCERPTS

    def encode(self, pieces: list[bytes], parallel: bool) -> list[np.ndarray]:
        """The ids of each piece, which must need no fallback. Excerpts of them are checked against `tokenizers`."""
        size = sum(map(len, pieces))
        self._excerpts_due += size / _BYTES_PER_EXCERPT
        if count := min(int(self._excerpts_due), -(-size // _EXCERPT)):
            self._excerpts_due -= count
            self._check_excerpts(pieces, count, parallel)
        return self._encode(pieces, parallel)

    def _check_excerpts(self, pieces: list[bytes], count: int, parallel: bool) -> None:
        ends = np.cumsum(np.fromiter(map(len, pieces), np.int64, len(pieces)))
        excerpts = []
        for position in (int(ends[-1]) * step // count for step in range(count)):
            index = int(np.searchsorted(ends, position, "right"))
            start = max(position - (int(ends[index]) - len(pieces[index])) - _EXCERPT // 2, 0)
            excerpts.append(pieces[index][start : start + _EXCERPT].decode(errors="ignore"))
        if (text := self.first_difference(excerpts, parallel)) is not None:
            raise Disagreement(f"gigatoken and tokenizers give different ids for {text[:60]!r}…")

    def first_difference(self, texts: list[str], parallel: bool = False) -> str | None:
        for text, ids in zip(texts, self._encode([text.encode() for text in texts], parallel), strict=True):
            if ids.tolist() != self._reference.encode(text, add_special_tokens=False).ids:
                return text
        return None

    def _encode(self, pieces: list[bytes], parallel: bool) -> list[np.ndarray]:
        with self._lock:
            if not parallel or not pieces:
                return list(map(self._engine.backend.encode, pieces))
            rows = self._engine.encode_batch(pieces).layout  # an Awkward Array, whose import takes 0.3 s
        ids = rows.content.data
        return [ids[start:stop] for start, stop in pairwise(rows.offsets.data.tolist())]


def load_fast(backend: Backend, reference: Tokenizer) -> FastEngine | None:
    """The fast engine, if it takes this backend and gets a probe of awkward text right."""
    if not _is_supported(backend):
        return None
    import gigatoken

    as_text = reference.encode_special_tokens
    added = [token for token in backend.added if not (as_text and token["special"])]
    # gigatoken wants a token for every byte. Bytes that have none get a made-up one, and go to `tokenizers`.
    characters = byte_characters() if backend.byte_level else []
    missing = {byte for byte, text in enumerate(characters) if reference.model.token_to_id(text) is None}
    if not missing.isdisjoint(range(32, 127)):
        return None
    spare = max([*backend.vocab.values(), *(token["id"] for token in backend.added)]) + 1 if missing else 0
    made_up = {characters[byte]: index for index, byte in enumerate(sorted(missing), spare)}
    # gigatoken lacks the step for digits. Without it, only other numerals and spaces before a digit get other ids.
    changes = {"pre_tokenizer": backend.pre_tokenizers[1]} if backend.has_single_digits else {}
    try:
        engine = gigatoken.Tokenizer.from_json(backend.to_json(made_up, added_tokens=added, **changes))
    except (RuntimeError, ValueError):
        return None
    fast = FastEngine(engine, reference, FallbackFinder(backend, as_text, missing))
    contents = [token["content"] for token in backend.added[:: len(backend.added) // 32 + 1]]
    probes = _PROBES + [f"{text}a{text} b {text} {text}{text}\n{text}" for text in contents]
    probes = ["".join(filter(fast.fallback.is_safe, probe)) for probe in probes]
    probes = [probe for probe in probes if not len(fast.fallback.find(probe.encode()))]
    return fast if fast.first_difference(probes) is None else None


def _is_supported(backend: Backend) -> bool:
    """Whether the backend is of a shape that the tests compare the engines on."""
    kinds = {step["type"] for step in backend.normalizers}
    allowed_pre_tokenizers = {"Split", "ByteLevel" if backend.byte_level else "Metaspace"}
    steps = backend.pre_tokenizers[1:] if backend.has_single_digits else backend.pre_tokenizers
    if any(step["type"] not in allowed_pre_tokenizers for step in steps):
        return False
    if backend.byte_level:
        # Under NFC, a token with other than ASCII could be spelt in the text in ways that a search would miss.
        findable = not kinds or all(token["content"].isascii() for token in backend.added if token["normalized"])
        return backend.plain_bpe and kinds <= {"NFC"} and findable
    normalized_added = "".join(token["content"] for token in backend.added if token["normalized"])
    if " " in normalized_added or "▁" in normalized_added or not kinds <= {"Prepend", "Replace"}:
        return False
    return backend.plain_bpe and backend.falls_back_to_bytes


def _digits_after_two_spaces(data: bytes) -> list[int]:
    """GPT-2's rule would take the last of the spaces away from the others."""
    array = np.frombuffer(data, np.uint8)
    digits = np.flatnonzero(array[2:] - np.uint8(ord("0")) < 10) + 2
    likely = digits[_MAY_END_A_SPACE[array[digits - 1]] & _MAY_END_A_SPACE[array[digits - 2]]]
    return [at for at in likely.tolist() if data[max(at - 6, 0) : at].decode(errors="ignore")[-2:].isspace()]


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
