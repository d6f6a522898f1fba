"""A seeded validation split for a dataset that has none."""

import hashlib
import math

import numpy as np

from stages.messages import UserError
from stages.ragged import Ragged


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


def held_out_by_content(rows: Ragged, share: float, seed: int) -> np.ndarray:
    """The validation indices, each decided by its own row. Adding rows moves none, and equal rows stay together."""
    held = []
    for index in range(len(rows)):
        row = rows.read(rows.offsets[index], rows.offsets[index + 1]).tobytes()
        if int.from_bytes(hashlib.sha256(b"%d %b" % (seed, row)).digest()[:8], "big") < share * 2**64:
            held.append(index)
    if not 0 < len(held) < len(rows):
        raise UserError(
            f"dataset.validation_share={share} holds out {len(held):,} of these {len(rows):,} rows by their content. "
            "Change the share, so that there are rows both for training and for validation."
        )
    return np.array(held)
