"""Runs of 13 tokens, by which two texts are seen to overlap, or samples to repeat each other."""

import numpy as np

from stages.windows.samplers import PADDING

GRAM = 13
MIN_IDS = 20  # text8 has 27 symbols
MIN_DISTINCT_SHARE = 0.25
_LOOKED_AT = 1 << 20  # tokens
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def gram_hashes(ids: np.ndarray, length: int = GRAM) -> np.ndarray:
    """A 64-bit hash of each run of `length` ids along the last axis."""
    ids = ids.astype(np.uint64)
    count = max(ids.shape[-1] - length + 1, 0)
    hashes = np.zeros((*ids.shape[:-1], count), np.uint64)
    for step in range(length):
        hashes += ids[..., step : step + count]
        hashes *= _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes


def is_varied(ids: np.ndarray) -> np.ndarray:
    """For each 13-gram along the last axis, whether most of its tokens differ from the token before.

    Indentation and rules of dashes do not, and are the same in unrelated texts.
    """
    changes = np.cumsum(np.diff(ids, prepend=ids[..., :1]) != 0, -1)
    return changes[..., GRAM - 1 :] - changes[..., : max(ids.shape[-1] - GRAM + 1, 0)] > GRAM // 2 + 2


def sample_grams(samples: np.ndarray) -> np.ndarray:
    """The sorted hashes of padded samples' 13-grams."""
    return np.sort(gram_hashes(samples)[samples[:, GRAM - 1 :] != PADDING])


def degeneracy(samples: np.ndarray) -> list[str]:
    """A warning if the samples can hardly be the text that was meant."""
    samples = samples[: max(_LOOKED_AT // samples.shape[1], 2)]
    ids = samples[samples != PADDING]
    distinct, grams = len(np.unique(ids)), sample_grams(samples)
    if distinct < min(MIN_IDS, len(ids) / 4):
        return [f"The samples are made of only {distinct} distinct ids. Check the data's field and the chat template."]
    repeated_rows = 1 - len({row.tobytes() for row in samples}) / len(samples)
    repeated_grams = np.count_nonzero(np.diff(grams) == 0) / max(len(grams), 1)
    if repeated_rows > 0.5 or repeated_grams > 1 - MIN_DISTINCT_SHARE:
        share = max(repeated_rows, repeated_grams)
        return [
            f"The samples are mostly repeats of each other ({share:.0%}). Use more text, or fewer or shorter samples."
        ]
    return []
