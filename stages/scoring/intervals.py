"""95% confidence intervals from a few independent groups of tokens, such as windows."""

import math

import numpy as np

_Z = 1.959964  # the normal distribution's 97.5th percentile
# Student's t at the same percentile, for 1 to 9 degrees of freedom.
_T = (12.706205, 4.302653, 3.182446, 2.776445, 2.570582, 2.446912, 2.364624, 2.306004, 2.262157)


def t_percentile(degrees: int) -> float:
    """Beyond the table, the Cornish-Fisher expansion is within 2e-4."""
    if degrees <= len(_T):
        return _T[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, float]:
    """A t interval for `sum(numerators) / sum(denominators)`, given each group's totals. It needs two groups."""
    groups, total = len(numerators), float(denominators.sum())
    ratio = float(numerators.sum()) / total
    residuals = numerators - ratio * denominators
    standard_error = math.sqrt(groups / (groups - 1) * float(np.square(residuals).sum())) / total
    margin = t_percentile(groups - 1) * standard_error
    return ratio - margin, ratio + margin


def share_interval(successes: float, trials: float) -> tuple[float, float]:
    """Wilson's interval. Unlike a t interval, it has a width when every trial came out the same."""
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    margin = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return centre - margin, centre + margin
