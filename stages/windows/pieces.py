"""The parts of a plan's windows that count: the replies in them, cut where the domain changes."""

from dataclasses import dataclass, replace

import numpy as np

from stages.util.spans import Spans
from stages.windows.plan import Plan, numbered


@dataclass(frozen=True)
class Pieces:
    """`plan` has a window for each piece, which starts where the real one does and scores only the piece."""

    plan: Plan
    window: np.ndarray  # the real one's index
    domain: np.ndarray

    @classmethod
    def of(cls, plan: Plan, spans: Spans) -> "Pieces":
        window, first, end = np.arange(len(plan)), plan.start + plan.score_from, plan.start + plan.length
        domains = None
        if spans.domains is not None:
            domains = np.stack([spans.domains[:, 0], np.append(spans.domains[1:, 0], np.iinfo(np.int64).max)], 1)
        for ranges in (spans.replies, domains):
            if ranges is not None:
                piece, first, end = _overlaps(first, end, ranges)
                window = window[piece]
        real = plan[window]
        return cls(
            replace(real, length=end - real.start, score_from=first - real.start), window, spans.domain_at(first)
        )

    def __getitem__(self, rows: np.ndarray) -> "Pieces":
        return Pieces(self.plan[rows], self.window[rows], self.domain[rows])

    def token_indices(self, plan: Plan) -> np.ndarray:
        """Where the pieces' tokens stand among all that `plan` scores."""
        piece, number = numbered(self.plan.scored)
        window_starts = np.cumsum(plan.scored) - plan.scored - plan.score_from
        return (window_starts[self.window] + self.plan.score_from)[piece] + number


def around_replies(plan: Plan, spans: Spans) -> Plan:
    """Narrow each window's scored range to its replies, and drop the windows that have no reply."""
    pieces = Pieces.of(plan, replace(spans, domains=None))
    windows, firsts, counts = np.unique(pieces.window, return_index=True, return_counts=True)
    return replace(
        plan[windows],
        score_from=pieces.plan.score_from[firsts],
        length=pieces.plan.length[firsts + counts - 1],
    )


def by_conversation(plan: Plan, offsets: np.ndarray, conversations: np.ndarray) -> Plan:
    """Keep only the first window of each document of a conversation, and group the windows by conversation."""
    conversation = range_at(plan.start, conversations)
    is_kept = (conversation < 0) | np.isin(plan.start, offsets)
    unit = np.where(conversation < 0, -1 - plan.group, conversation)[is_kept]
    return replace(plan[is_kept], group=np.cumsum(np.diff(unit, prepend=unit[:1]) != 0))


def range_at(positions: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """The index of the ordered range that holds each position, or -1."""
    index = np.searchsorted(ranges[:, 1], positions, "right")
    return np.where(np.append(ranges[:, 0], np.iinfo(np.int64).max)[index] <= positions, index, -1)


def glm_totals(plan: Plan, text: np.ndarray) -> dict[str, int]:
    """What GLM's metrics divide by for a part of the text, as if it were the whole."""
    return {"tokens": int(plan.scored.sum()) + 1, "words": round(text[:, 1].sum())}


def _overlaps(first: np.ndarray, end: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every overlap of a `[first, end)` with one of the ordered ranges: which one it was, and its own bounds."""
    lowest = np.searchsorted(ranges[:, 1], first, "right")
    which, number = numbered(np.maximum(np.searchsorted(ranges[:, 0], end, "left") - lowest, 0))
    met = ranges[lowest[which] + number]
    first, end = np.maximum(first[which], met[:, 0]), np.minimum(end[which], met[:, 1])
    return which[first < end], first[first < end], end[first < end]
