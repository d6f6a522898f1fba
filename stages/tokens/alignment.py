"""Turns a folder's spans from bytes into tokens."""

from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np
from tokenizers import Tokenizer as BackendTokenizer

from stages.messages import UserError
from stages.tokens.backend import Backend
from stages.tokens.mistral import MARKER
from stages.tokens.tokenizer import Tokenizer
from stages.util.ragged import Ragged
from stages.util.spans import Spans

_UNSPELT = (b" ", b"\n", b"\t", b"\r", MARKER.encode())  # what a special token beside it may swallow

EndsOf = Callable[[bytes, np.ndarray], np.ndarray]


def in_tokens(spans: Spans, text: Ragged, ids: Ragged, ends_of: EndsOf) -> Spans:
    """A range takes every token that overlaps it. A token belongs to the domain in which it ends.

    `ends_of` gives, for a document's text and ids, the byte at which each token ends.
    """

    @lru_cache(maxsize=1)  # positions come in order
    def ends(document: int) -> np.ndarray:
        return ends_of(text[document].tobytes(), np.asarray(ids[document]))

    def first_tokens(positions: np.ndarray) -> np.ndarray:
        documents = np.searchsorted(text.offsets, positions, "right") - 1
        found = np.array(ids.offsets[documents])
        for row, (document, position) in enumerate(zip(documents, positions - text.offsets[documents], strict=True)):
            found[row] += np.searchsorted(ends(document), position, "right") if position else 0
        return found

    def after_last_tokens(positions: np.ndarray) -> np.ndarray:
        documents = np.searchsorted(text.offsets, positions, "left") - 1
        found = np.array(ids.offsets[documents])
        for row, (document, position) in enumerate(zip(documents, positions - text.offsets[documents], strict=True)):
            found[row] += min(np.searchsorted(ends(document), position, "left") + 1, len(ends(document)))
        return found

    return spans.moved(first_tokens, after_last_tokens)


class TokenEnds:
    """Where each token ends in its text: by spelling the tokens out or, failing that, by their offsets."""

    def __init__(self, tokenizer: Tokenizer, add_special_tokens: bool, specials_as_text: bool) -> None:
        self._tokenizer, self._decoder = tokenizer, tokenizer.decoder()
        self._as_text = specials_as_text or tokenizer.frozen.options["as_text"]
        self._before, self._after = tokenizer.encoder(add_special_tokens=add_special_tokens).added_ids()

    def __call__(self, text: bytes, ids: np.ndarray) -> np.ndarray:
        own = ids[len(self._before) : len(ids) - len(self._after)].tolist()
        ends = self._by_spelling(text, own)
        if ends is None:
            ends = self._by_offsets(text, own)
        return np.array([0] * len(self._before) + ends + [len(text)] * len(self._after))

    def _by_spelling(self, text: bytes, ids: list[int]) -> list[int] | None:
        ends, position = [], 0
        for piece in map(self._decoder.spell, ids):
            while not text.startswith(piece, position):
                if piece.startswith(b" ") and text.startswith(piece[1:], position):  # SentencePiece added the space
                    piece = piece[1:]
                elif skipped := next((one for one in _UNSPELT if text.startswith(one, position)), None):
                    position += len(skipped)
                else:
                    return None
            position += len(piece)
            ends.append(position if piece else position + 1)  # an added space belongs to what follows it
        return None if text[position:].strip() else ends

    def _by_offsets(self, text: bytes, ids: list[int]) -> list[int]:
        if self._tokenizer.frozen.options["kind"] == "backend":
            encoding = self._backend.encode(text.decode())
            if encoding.ids == ids:
                starts = np.flatnonzero(np.frombuffer(text, np.uint8) & 0xC0 != 0x80)  # of the characters
                characters = np.maximum.accumulate([end for _, end in encoding.offsets])
                return np.append(starts, len(text))[characters].tolist()
        raise UserError(
            "This tokenizer's tokens cannot be traced back to their text, which replies and domains need. "
            "protocol=documents keeps the rows apart, and needs no tracing."
        )

    @cached_property
    def _backend(self) -> BackendTokenizer:
        """The backend without its post-processor, which would trim white space off the offsets."""
        backend = BackendTokenizer.from_str(Backend(self._tokenizer.frozen.backend).to_json(post_processor=None))
        backend.encode_special_tokens = self._as_text
        return backend
