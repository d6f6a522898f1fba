"""Groups windows into padded batches, with NumPy alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from stages.windows.plan import NO_PREFIX, Plan


@dataclass(frozen=True)
class Batch:
    inputs: np.ndarray  # [windows, tokens], padded on the right, where a causal model needs no mask
    positions: np.ndarray  # into the flattened inputs: those whose next token is scored
    targets: np.ndarray

    def arguments(self, device: Any, dtype: Any) -> dict[str, Any]:
        """What the model is given besides the inputs."""
        return {}


@dataclass
class TokenTree:
    """The inputs of several windows, in which equal starts stand once."""

    tokens: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # for each window, the places of its inputs in `tokens`
    _places: dict[tuple[int, int], int] = field(default_factory=dict)  # by the place before, and the token

    def add(self, inputs: list[int], capacity: int) -> bool:
        """Add a window, unless the tokens that are new would not fit."""
        path = [-1]
        while len(path) <= len(inputs) and (key := (path[-1], inputs[len(path) - 1])) in self._places:
            path.append(self._places[key])
        new = inputs[len(path) - 1 :]
        if self.tokens and len(self.tokens) + len(new) > capacity:
            return False
        for token in new:
            path.append(self._places.setdefault((path[-1], token), len(self.tokens)))
            self.tokens.append(token)
        self.paths.append(path[1:])
        return True


def input_lengths(plan: Plan) -> np.ndarray:
    return plan.length + (plan.prefix != NO_PREFIX) - 1


def longest_first(plan: Plan) -> np.ndarray:
    """The windows that score anything. In this order batches need little padding, and the largest runs first."""
    order = np.argsort(-input_lengths(plan), kind="stable")
    return order[plan.scored[order] > 0]


def token_indices(plan: Plan, windows: np.ndarray) -> np.ndarray:
    """Where the scored tokens of `windows` stand among all of the plan's."""
    counts = plan.scored[windows]
    shifts = np.cumsum(plan.scored)[windows] - np.cumsum(counts)
    return np.repeat(shifts, counts) + np.arange(counts.sum())


def spans(
    lengths: np.ndarray, tokens: int, windows: int | None = None, groups: np.ndarray | None = None
) -> Iterator[slice]:
    """Cut descending `lengths` into batches of `windows` each or, by default, of at most `tokens` once padded.

    Windows share a batch only if they have the same entry in `groups`.
    """
    changes = [] if groups is None else (np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist()
    for first, end in pairwise([0, *changes, len(lengths)]):
        while first < end:
            stop = min(first + (windows or max(1, tokens // int(lengths[first]))), end)
            yield slice(first, stop)
            first = stop


def unpadded_spans(lengths: np.ndarray, tokens: int) -> Iterator[slice]:
    """Cut `lengths`, which are in any order, into runs of about `tokens`."""
    changes = np.flatnonzero(np.diff((np.cumsum(lengths) - 1) // max(tokens, 1))) + 1
    return (slice(*bounds) for bounds in pairwise([0, *changes.tolist(), len(lengths)]))


def gather(ids: np.ndarray, plan: Plan) -> Batch:
    lengths = input_lengths(plan)
    inputs = np.empty((len(plan), lengths.max()), np.int64)
    positions, targets = [], []
    for row, (length, scored) in enumerate(zip(lengths, plan.scored, strict=True)):
        window = plan.window(ids, row)
        inputs[row, :length], inputs[row, length:] = window[:-1], window[-2]
        positions.append(row * inputs.shape[1] + np.arange(length - scored, length))
        targets.append(window[-scored:])
    return Batch(inputs, np.concatenate(positions), np.concatenate(targets))


def largest_id(ids: np.ndarray, plan: Plan) -> int:
    return int(max(ids[plan.start.min() : (plan.start + plan.length).max()].max(), plan.prefix.max()))


def first_tokens(ids: np.ndarray, plan: Plan) -> np.ndarray:
    """The first few inputs of the first batch."""
    return plan.window(ids, int(longest_first(plan)[0]))[:-1][:8]
