"""SVD-LLM's sampler, which draws places in the text and tokenizes from there."""

from collections.abc import Callable

import numpy as np

from stages.messages import UserError
from stages.ragged import Ragged
from stages.windows.rows import padded
from stages.windows.samplers import Rng, Samples, check_size

CHARACTERS_PER_TOKEN = 10  # how much text is tokenized for a sample
_BLOCK = 1 << 16  # bytes whose characters are counted together


def from_characters(text: Ragged, encode: Callable[[str], np.ndarray], nsamples: int, seqlen: int, rng: Rng) -> Samples:
    """As in the original there is one draw more than `nsamples`, and the last sample is dropped.

    A draw whose text gives too few tokens is lost and not repeated. `lost_draws` has the numbers of those.
    """
    check_size(nsamples, seqlen)
    characters = _Characters(text)
    if characters.count <= seqlen:
        raise UserError(f"The text has only {characters.count} characters. Lower seqlen={seqlen}, or use more text.")
    samples, lost = [], []
    for draw in range(nsamples + 1):
        start = rng.randint(0, characters.count - seqlen - 1)
        ids = encode(characters.read(start, CHARACTERS_PER_TOKEN * seqlen))
        if len(ids) < seqlen:
            lost.append(draw)
        else:
            samples.append(ids[:seqlen])
    samples = samples[:-1]
    if nsamples and not samples:
        raise UserError(f"The text is too short to give samples of seqlen={seqlen} tokens. Lower it, or use more text.")
    return padded(samples, seqlen), {"skipped": len(lost), "missing": nsamples - len(samples), "lost_draws": lost}


class _Characters:
    """Finds a character in UTF-8 bytes without decoding all that precedes it."""

    def __init__(self, text: Ragged) -> None:
        self._text = text
        blocks = range(0, len(text.values), _BLOCK)
        self._before_block = np.cumsum([0, *(len(self._starts_in(first)) for first in blocks)])
        self.count = int(self._before_block[-1])

    def read(self, start: int, length: int) -> str:
        block = int(np.searchsorted(self._before_block, start, "right")) - 1
        first = block * _BLOCK + int(self._starts_in(block * _BLOCK)[start - self._before_block[block]])
        # A character has at most four bytes. Only the last one read can be incomplete.
        return self._text.read(first, first + 4 * length).tobytes().decode(errors="ignore")[:length]

    def _starts_in(self, first: int) -> np.ndarray:
        return np.flatnonzero(self._text.read(first, first + _BLOCK) & 0xC0 != 0x80)
