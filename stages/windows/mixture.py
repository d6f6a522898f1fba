"""One calibration set from several sources."""

import math
import random
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from stages.messages import UserError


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
