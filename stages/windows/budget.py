"""Chooses the windows that a budget of tokens pays for: a fair sample of the whole text, and as much of each domain."""

import numpy as np

_TRIED_COUNTS = 41


def within_budget(tokens: np.ndarray, domain: np.ndarray, budget: int) -> np.ndarray:
    """The indices of the chosen windows, in order. `tokens` is how many each window scores.

    A domain that has less than its share leaves the rest to the others. Each gets at least one window.
    """
    members = sorted((np.flatnonzero(domain == one) for one in np.unique(domain)), key=lambda some: tokens[some].sum())
    chosen = []
    for done, windows in enumerate(members):
        chosen.append(windows[_spread(tokens[windows], budget / (len(members) - done))])
        budget -= min(int(tokens[chosen[-1]].sum()), budget // (len(members) - done))
    return np.sort(np.concatenate(chosen))


def _spread(tokens: np.ndarray, share: float) -> np.ndarray:
    """One window from each of some even stretches, whose number is fitted to the share."""
    usual = share / tokens.mean()
    counts = np.unique(np.clip(np.round(usual * np.linspace(0.8, 1.2, _TRIED_COUNTS)), 1, len(tokens))).astype(int)
    return min(
        (_one_from_each(len(tokens), count) for count in counts), key=lambda some: abs(tokens[some].sum() - share)
    )


def _one_from_each(windows: int, stretches: int) -> np.ndarray:
    """The place within a stretch varies by the golden ratio, so that no period in the text can line up with it."""
    edges = np.arange(stretches + 1) * windows // stretches
    places = (0.5 + np.arange(stretches) * (5**0.5 - 1) / 2) % 1
    return edges[:-1] + (places * np.diff(edges)).astype(int)
