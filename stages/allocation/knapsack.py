"""Chooses a type for each tensor, for the lowest sum of KL divergences within a number of bytes."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

FILLED = 0.005  # the share of the room that may be left over
_LARGEST = 2  # tensors, such as the embeddings and the head, whose every type is tried
_UNFILLED_PENALTY = 1.05  # a choice that leaves more over must be so much better


class Option(NamedTuple):
    bytes: int
    kl: float
    type: str


class Knapsack:
    """Starts from each tensor's smallest type, and takes the steps up in the order of their gain for each byte."""

    def __init__(self, options: Mapping[str, list[Option]]) -> None:
        self._names, self._options = list(options), [_undominated(some) for some in options.values()]
        shape = len(self._names), max(map(len, self._options))
        self._bytes, self._kl = np.zeros(shape, np.int64), np.full(shape, np.inf)
        steps = []
        for tensor, some in enumerate(self._options):
            self._bytes[tensor, : len(some)], self._kl[tensor, : len(some)] = zip(
                *(one[:2] for one in some), strict=True
            )
            for low, high in pairwise(_convex_hull(some)):
                steps.append((_slope(low, high), tensor, some.index(high), high.bytes - low.bytes, high.kl - low.kl))
        self._steps = np.array(sorted(steps)).reshape(-1, 5).T

    @property
    def min_bytes(self) -> int:
        return int(self._bytes[:, 0].sum())

    @property
    def max_bytes(self) -> int:
        return int(self._bytes.max(1).sum())

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes and the KL divergence of the best choices, from the smallest to the largest."""
        starts = (self.min_bytes, self._kl[:, 0].sum())
        sizes, kl = (np.cumsum([start, *steps]) for start, steps in zip(starts, self._steps[3:], strict=True))
        return sizes, np.maximum(kl, 0)

    def choose(self, room: int) -> dict[str, str]:
        """`room` is at least `min_bytes`."""
        every = np.arange(len(self._names))

        def cost(chosen: np.ndarray) -> float:
            is_filled = self._bytes[every, chosen].sum() >= (1 - FILLED) * room
            return self._kl[every, chosen].sum() * (1 if is_filled else _UNFILLED_PENALTY)

        # One step of the largest tensors is coarse, and so may be the first step that does not fit.
        next_step = self._steps[1, np.cumsum(self._steps[3]) > room - self.min_bytes][:1].astype(int)
        tried = [*np.argsort(-self._bytes.max(1), kind="stable")[:_LARGEST], *next_step]
        trials = [self._with(tensor, option, room) for tensor in tried for option in range(len(self._options[tensor]))]
        best = min((chosen for chosen in trials if chosen is not None), key=cost)
        return {name: some[option].type for name, some, option in zip(self._names, self._options, best, strict=True)}

    def _with(self, tensor: int, option: int, room: int) -> np.ndarray | None:
        """The choice in which this tensor has this option, if any fits."""
        every, chosen = np.arange(len(self._names)), np.zeros(len(self._names), np.int64)
        chosen[tensor] = option
        if (left := room - self._bytes[every, chosen].sum()) < 0:
            return None
        _, tensors, options, sizes, _ = self._steps[:, self._steps[1] != tensor]
        taken = np.searchsorted(np.cumsum(sizes), left, "right")
        np.maximum.at(chosen, tensors[:taken].astype(int), options[:taken].astype(int))
        while True:  # the next step is too large, but smaller ones may fit
            sizes, kl = self._bytes[every, chosen], self._kl[every, chosen]
            extra = self._bytes - sizes[:, None]
            fits = (extra > 0) & (extra <= room - sizes.sum())
            if not fits.any():
                return chosen
            gains = np.where(fits, (kl[:, None] - self._kl) / np.maximum(extra, 1), -np.inf)
            best, its_option = np.unravel_index(gains.argmax(), gains.shape)
            chosen[best] = its_option


def _undominated(options: list[Option]) -> list[Option]:
    """The options in order of size, without those that a smaller one matches."""
    kept: list[Option] = []
    for option in sorted(options):
        if not kept or option.kl < kept[-1].kl:
            kept.append(option)
    return kept


def _convex_hull(options: list[Option]) -> list[Option]:
    hull: list[Option] = []
    for option in options:
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


def _slope(low: Option, high: Option) -> float:
    return (high.kl - low.kl) / (high.bytes - low.bytes)
