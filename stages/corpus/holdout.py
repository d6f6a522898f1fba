"""Chooses the rows that are held out for validation, where a dataset has no split for that."""

import hashlib
import math

import numpy as np

from stages.corpus import streams
from stages.messages import UserError
from stages.util.ragged import Ragged


def held_out(count: int, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The train and validation indices that `datasets`' `train_test_split` picks with this seed, in row order."""
    size = math.ceil(count * share)
    if not 0 < size < count:
        raise UserError(
            f"dataset.validation_share={share} of {count:,} rows leaves no rows for training or for validation. "
            "Change the share, give a validation file, or set dataset.lines=true to make each line of a txt file a row."
        )
    order = np.random.default_rng(seed).permutation(count)
    return np.sort(order[size:]), np.sort(order[:size])


def row_hashes(rows: Ragged, seed: int) -> np.ndarray:
    """A number for each row that depends on its text alone. Adding rows changes none, and equal rows get the same."""
    salt, digests = b"%d " % seed, bytearray()
    digest = hashlib.sha256(salt)
    for values, ends in streams.read(rows):
        text, start = values.data, 0
        for end in ends.tolist():
            digest.update(text[start:end])
            digests += digest.digest()[:8]
            digest, start = hashlib.sha256(salt), end
        digest.update(text[start:])
    return np.frombuffer(digests, ">u8").astype(np.uint64)
