"""Where a text can be cut without changing an id.

A cut lies between a letter or digit and a space, line break, comma or full stop. The piece after it is encoded with
that letter in front, its anchor, and the anchor's ids are then dropped. Whatever a tokenizer does at the start of a
text (a prefix space, stripping) thus happens to the anchor. The cut is safe if nothing else reaches across it:
every rule must be local, looking no further than the current word, and the two characters must never share a token.
"""

import re
import unicodedata
from functools import cached_property
from typing import Any

from stages.tokens.backend import Backend

_CANDIDATE = re.compile(rb"(?<=[0-9A-Za-z\x80-\xbf])(?:[ \n\r\t,.]|%s|%s)" % ("。".encode(), "，".encode()))

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2_PATTERN = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
# None of these looks behind, or matches from a letter or digit on into what follows a cut.
_LOCAL_PATTERNS = {
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",  # GPT-2
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",  # Llama 3
    QWEN2_PATTERN,
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",  # Qwen 3.5
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",  # gpt-oss
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",  # Tekken
    r" ?[^(\s|[.,!?…。，、।۔،])]+",  # BLOOM
    r"\p{N}{1,3}",
    r"[0-9][0-9][0-9]",
}
_LOCAL_NORMALIZERS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Strip", "Prepend"}
_LOCAL_NORMALIZERS |= {"Precompiled", "Nmt"}
_LOCAL_PRE_TOKENIZERS = {"ByteLevel", "Metaspace", "BertPreTokenizer", "Whitespace", "WhitespaceSplit", "Digits"}
_LOCAL_PRE_TOKENIZERS |= {"Punctuation", "CharDelimiterSplit"}


class Cutter:
    """Finds cuts in UTF-8 bytes. With a backend that it cannot reason about, it finds none."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._verdicts: dict[bytes, bool] = {}
        self.can_cut = (
            all(_is_local_normalizer(step, backend) for step in backend.normalizers)
            and all(map(_is_local_pre_tokenizer, backend.pre_tokenizers))
            and not backend.model.get("dropout")
        )

    def first(self, data: bytes, start: int, stop: int) -> int | None:
        """The first cut in `data[start:stop]`. Its anchor may lie before `start`."""
        if self.can_cut and start < stop:
            for match in _CANDIDATE.finditer(data, start, stop):
                if self.allows(data[anchor_start(data, match.start()) : match.end()]):
                    return match.start()
        return None

    def near(self, data: bytes, start: int, stop: int) -> int | None:
        """A cut in `data[start:stop]` that is not far from `stop`."""
        reach = 32
        while (cut := self.first(data, max(start, stop - reach), stop)) is None and stop - reach > start:
            reach *= 4
        return cut

    def allows(self, pair: bytes) -> bool:
        """Whether a cut between these two characters is safe in every text."""
        if pair not in self._verdicts:
            text = pair.decode(errors="ignore")  # a buffer may begin inside a character
            self._verdicts[pair] = self.can_cut and len(text) == 2 and self._is_safe(text[0], text[1])
        return self._verdicts[pair]

    def _is_safe(self, letter: str, mark: str) -> bool:
        backend = self._backend
        if not _is_plain(letter) or unicodedata.normalize("NFKC", letter) != letter or "\u1100" <= letter <= "\u11ff":
            return False  # the last are Hangul jamo, which compose with what precedes them
        left, whole = backend.normalize(letter), backend.normalize(f"{letter}{mark}a")
        bare = left.strip(" ▁")
        if not (bare and all(map(_is_plain, bare)) and whole.startswith(left) and whole.endswith("a")):
            return False
        right = whole[len(left) : -1]
        if len(right) != 1 or right not in " \n\r\t,.。，▁":
            return False
        # An added token must neither span the cut nor end at it, for what follows one starts a text anew.
        risks = (letter + mark, left[-1] + right, letter + "\0", bare[-1] + "\0")
        if any(risk in self._added_texts for risk in risks):
            return False
        if not backend.pre_tokenizers:
            return self._never_merge(left[-1], right)
        words, anchor = self._words(whole), self._words(left)
        if words[: len(anchor)] == anchor:
            return True
        # The pre-tokenizer leaves both characters in one word, so only the model can keep them apart.
        last_word = anchor[-1]
        return self._never_merge(last_word[-1], words[len(anchor) - 1][len(last_word)])

    def _words(self, text: str) -> list[str]:
        return [word for word, _ in self._backend.rules.pre_tokenizer.pre_tokenize_str(text)]

    def _never_merge(self, left: str, right: str) -> bool:
        """Whether BPE never joins these two symbols, which is so if no token holds them side by side."""
        backend = self._backend
        if not backend.plain_bpe or backend.model.get("ignore_merges") or backend.byte_level:
            return False
        known = backend.falls_back_to_bytes or (left in backend.vocab and right in backend.vocab)
        return known and left + right not in self._vocab_texts

    @cached_property
    def _added_texts(self) -> str:
        backend = self._backend
        normalized = [backend.normalize(token["content"]) for token in backend.added if token["normalized"]]
        return "".join(f"{text}\0" for text in [token["content"] for token in backend.added] + normalized)

    @cached_property
    def _vocab_texts(self) -> str:
        return "\0".join(self._backend.vocab)


def anchor_start(data: bytes, cut: int) -> int:
    """Where the character before `cut` begins."""
    start = cut - 1
    while start > 0 and data[start] & 0xC0 == 0x80:
        start -= 1
    return start


def _is_plain(character: str) -> bool:
    """A letter or digit in every version of Unicode that a library might use."""
    category = unicodedata.category(character)
    return category in ("Ll", "Lu", "Lo", "Nd") and category == unicodedata.ucd_3_2_0.category(character)


def _is_local_normalizer(step: dict[str, Any], backend: Backend) -> bool:
    if step["type"] != "Replace":
        return step["type"] in _LOCAL_NORMALIZERS
    pattern = step["pattern"]
    if "String" in pattern:
        return len(pattern["String"]) == 1
    # A run of spaces must become what a single space becomes.
    first = backend.pre_tokenizers[0] if backend.pre_tokenizers else {}
    is_space = step["content"] in (" ", first.get("replacement"))
    return is_space and pattern["Regex"] in (" {2,}", r"\s+")


def _is_local_pre_tokenizer(step: dict[str, Any]) -> bool:
    if step["type"] != "Split":
        return step["type"] in _LOCAL_PRE_TOKENIZERS
    pattern = step["pattern"]
    if "String" in pattern:
        return len(pattern["String"]) == 1 and not step["invert"]
    keeps_matches_apart = step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step["invert"])
    return keeps_matches_apart and pattern["Regex"] in _LOCAL_PATTERNS
