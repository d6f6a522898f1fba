"""Calibration draws. They make the very RNG calls of the GPTQ family's loaders, so a seed gives the papers' samples."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from stages.messages import UserError
from stages.util.ragged import Ragged
from stages.windows.plan import NO_PREFIX, Plan

Rng = Any  # a random.Random, or the `random` module itself

Samples = tuple[np.ndarray, dict[str, Any]]  # `[nsamples, seqlen]` ids, and counts of what was passed over

PADDING = -100  # after the end of a short sample; no model takes it as an id
TRAIN_SHARE = 0.9  # of the tokens or rows, where EfficientQAT keeps the rest for its validation samples
MAX_SAMPLES = 10**7
MAX_TOKENS = 2**32  # in all samples together, which take 32 GiB as int64

# After this many draws with no long document, make sure that there is one before drawing on.
MAX_MISSES = 2000
CHARACTERS_PER_TOKEN = 10  # how much text is tokenized for a sample
_AT_ONCE = 4096  # documents that are tokenized together to find a long one
_BLOCK = 1 << 16  # bytes whose characters are counted together


def from_stream(total: int, nsamples: int, seqlen: int, rng: Rng) -> Plan:
    """Windows at random places in a stream of `total` tokens. They may overlap."""
    check_size(nsamples, seqlen)
    if total < seqlen:
        raise UserError(f"The text has {total} tokens, fewer than seqlen={seqlen}. Lower seqlen or use more text.")
    return Plan.of([_offset(total, seqlen, rng) for _ in range(nsamples)], seqlen)


def from_split_stream(total: int, nsamples: int, validation_samples: int, seqlen: int, rng: Rng) -> Plan:
    """Windows of the stream's first part, then windows of the rest. Those may begin up to `seqlen` tokens before it."""
    check_size(nsamples + validation_samples, seqlen)
    last = int(total * TRAIN_SHARE) - seqlen - 1
    if last < 0:
        raise UserError(
            f"The text has {total} tokens, too few to split for seqlen={seqlen}. Lower it or use more text."
        )
    starts = [rng.randint(0, last) for _ in range(nsamples)]
    return Plan.of(starts + [rng.randint(last, total - seqlen - 1) for _ in range(validation_samples)], seqlen)


def from_chunks(plan: Plan, nsamples: int, seqlen: int, rng: Rng) -> Plan:
    """Full windows of `plan`, none of them twice."""
    check_size(nsamples, seqlen)
    full = np.flatnonzero(plan.length + (plan.prefix != NO_PREFIX) == seqlen)
    if len(full) < nsamples:
        raise UserError(
            f"The text makes {len(full)} full chunks of seqlen={seqlen} tokens, fewer than nsamples={nsamples}. "
            "Lower nsamples or seqlen, use more text, or allow overlaps with dataset.sampler=stream."
        )
    return plan[full[rng.sample(range(len(full)), nsamples)]]


def from_documents(
    count: int,
    tokens_of: Callable[[int], np.ndarray],
    max_tokens: np.ndarray,
    nsamples: int,
    seqlen: int,
    rng: Rng,
    *,
    longer: bool = False,
    distinct: bool = False,
    lengths_of: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Samples:
    """A window from each of `nsamples` random documents of at least `seqlen` tokens (more than that, with `longer`).

    `max_tokens` bounds each document's length from above, which rules most of them out untokenized.
    `lengths_of` counts the tokens of many documents, faster than `tokens_of` would.
    `skipped` counts the distinct documents that were drawn and found too short.
    With `distinct`, as in LLM-Pruner, no document is used twice and a window may also end at its document's end.
    """
    check_size(nsamples, seqlen)
    documents = _Documents(tokens_of, max_tokens, needed=seqlen + 1 if longer else seqlen)
    samples = np.empty((nsamples, seqlen), np.int64)
    skipped = set()
    for sample in samples:
        misses = 0
        while True:
            if not documents.long and misses == min(MAX_MISSES, count):
                documents.find_long(seqlen, lengths_of)
            index = rng.randint(0, count - 1)
            if documents.is_long(index):
                break
            skipped.add(index)
            misses += 1
        ids = documents.long[index]
        if distinct:
            documents.use_up(index)
        start = rng.randint(0, len(ids) - seqlen) if distinct else _offset(len(ids), seqlen, rng)
        sample[:] = ids[start : start + seqlen]
    return samples, {"skipped": len(skipped - documents.used)}


def gather(ids: np.ndarray, plan: Plan, seqlen: int) -> np.ndarray:
    """The windows of a plan whose windows are all full, as a new int64 array."""
    ids = np.asarray(ids) if isinstance(ids, np.memmap) else ids  # a plain view is sliced several times faster
    samples = np.empty((len(plan), seqlen), np.int64)
    for index in range(len(plan)):
        samples[index] = plan.window(ids, index)
    return samples


def padded(samples: list[np.ndarray], seqlen: int) -> np.ndarray:
    array = np.full((len(samples), seqlen), PADDING, np.int64)
    for row, ids in zip(array, samples, strict=True):
        row[: len(ids)] = ids
    return array


def unpadded(samples: Iterable[np.ndarray]) -> list[np.ndarray]:
    return [row[row != PADDING] if PADDING in row else row for row in samples]


def with_first_token(samples: np.ndarray, token: int) -> np.ndarray:
    """Put the token before each sample that does not start with it. A full sample loses its last token."""
    for row in samples:
        if row[0] != token:
            row[1:], row[0] = row[:-1].copy(), token
    return samples


def _offset(length: int, seqlen: int, rng: Rng) -> int:
    # The originals never draw the last place. Widening their range would change every seed's samples.
    return 0 if length == seqlen else rng.randint(0, int(length) - seqlen - 1)


def check_size(nsamples: int, seqlen: int) -> None:
    if nsamples < 0 or seqlen < 1:
        raise UserError(f"seqlen must be positive and nsamples not negative, but they are {seqlen} and {nsamples}.")
    if nsamples > MAX_SAMPLES or nsamples * seqlen > MAX_TOKENS:
        raise UserError(
            f"nsamples={nsamples} of seqlen={seqlen} is past the limit of {MAX_SAMPLES:,} samples and "
            f"{MAX_TOKENS:,} tokens. To train on a whole corpus, use the chunk stage."
        )


class _Documents:
    """Tokenizes each document at most once, and keeps the ids of only those with at least `needed` tokens."""

    def __init__(self, tokens_of: Callable[[int], np.ndarray], max_tokens: np.ndarray, needed: int) -> None:
        self.tokens_of, self.max_tokens, self.needed = tokens_of, max_tokens, needed
        self.lengths: dict[int, int] = {}
        self.long: dict[int, np.ndarray] = {}
        self.used: set[int] = set()

    def use_up(self, index: int) -> None:
        self.used.add(index)
        self.lengths[index] = 0
        del self.long[index]

    def length(self, index: int) -> int:
        if index not in self.lengths:
            ids = self.tokens_of(index)
            self.lengths[index] = len(ids)
            if len(ids) >= self.needed:
                self.long[index] = ids
        return self.lengths[index]

    def is_long(self, index: int) -> bool:
        return self.max_tokens[index] >= self.needed and self.length(index) >= self.needed

    def find_long(self, seqlen: int, lengths_of: Callable[[np.ndarray], np.ndarray] | None) -> None:
        """Fail unless a long document exists. The likeliest are tried first, and then the rest many at a time."""
        longest, likeliest = 0, np.argsort(self.max_tokens)[::-1]
        for index in likeliest[:MAX_MISSES].tolist():
            if self.max_tokens[index] <= longest:
                break
            longest = max(longest, self.length(index))
            if longest >= self.needed:
                return
        else:
            rest = np.sort(likeliest[MAX_MISSES:][self.max_tokens[likeliest[MAX_MISSES:]] >= self.needed])
            for some in np.array_split(rest, len(rest) // _AT_ONCE + 1):
                lengths = lengths_of(some) if lengths_of else np.array(list(map(self.length, some.tolist())))
                longest = max(longest, int(lengths[~np.isin(some, list(self.used))].max(initial=0)))
                if longest >= self.needed:
                    return
        if self.used:
            raise UserError(f"Only {len(self.used)} documents have seqlen={seqlen} tokens. Lower nsamples or seqlen.")
        raise UserError(
            f"No document is long enough for seqlen={seqlen}: that takes {self.needed} tokens, and the longest has "
            f"{longest}. Lower seqlen, or draw across documents with dataset.sampler=stream."
        )


def from_characters(text: Ragged, encode: Callable[[str], np.ndarray], nsamples: int, seqlen: int, rng: Rng) -> Samples:
    """SVD-LLM's draw by character. As in the original, it makes one draw more than `nsamples` and drops the last.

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


def shares(weights: Sequence[float], nsamples: int) -> list[int]:
    """Counts in proportion to `weights` that add up to `nsamples`: by largest remainder, ties to the earlier source."""
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise UserError(f"A mixture's weights must be zero or more, and not all zero, but they are {list(weights)}.")
    exact = [Fraction(str(weight)) for weight in weights]  # as typed, so that 0.1 : 0.3 is 1 : 3
    quotas = [weight * nsamples / sum(exact) for weight in exact]
    counts = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(len(counts)), key=lambda source: -(quotas[source] % 1))
    for source in by_remainder[: nsamples - sum(counts)]:
        counts[source] += 1
    return counts


def interleave(samples: Sequence[np.ndarray], seed: int) -> np.ndarray:
    """All sources' rows in a seeded order, so that a tool that takes only the first few still gets a mixture."""
    rows = np.concatenate(samples)
    return rows[random.Random(seed).sample(range(len(rows)), len(rows))]
