"""text8 as 27 symbols: a to z are 0 to 25, and the space, which also pads, is 26."""

import numpy as np

from stages.messages import UserError
from stages.tokens.encoder import Encoder
from stages.tokens.shards import CutFinder, Shard
from stages.util.executor import Arrays
from stages.util.ragged import Ragged

SYMBOLS = b"abcdefghijklmnopqrstuvwxyz "
PAD = SYMBOLS.index(b" ")
_UNKNOWN = len(SYMBOLS)
_IDS = np.full(256, _UNKNOWN, np.uint16)
_IDS[list(SYMBOLS)] = range(len(SYMBOLS))


def encode(values: np.ndarray) -> np.ndarray:
    ids = _IDS[values]
    if ids.max(initial=0) == _UNKNOWN:
        excerpt = values.ravel()[ids.argmax() :][:24].tobytes().decode(errors="ignore")
        raise UserError(
            f"The text8 encoding has only a to z and the space, but the text has {excerpt[:1]!r}, in {excerpt!r}. "
            "Use dataset.encoding=tokenizer for other text."
        )
    return ids


class Text8Encoder(Encoder):
    def __init__(self) -> None:
        super().__init__(len(SYMBOLS))

    @property
    def cutter(self) -> CutFinder:
        return _CutAnywhere()

    def encode_shard(self, documents: Ragged, shard: Shard) -> Arrays:
        ids = encode(documents.read(shard.start, shard.stop))
        ends = np.array(documents.offsets[shard.first + 1 : shard.last + 1]) - shard.start  # a byte is a symbol
        return {"ids": ids, "ends": ends, "specials": ids[:0]}


class _CutAnywhere:
    can_cut = True

    def first(self, data: bytes, start: int, stop: int) -> int | None:
        return start if start < stop else None
