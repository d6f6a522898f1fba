"""The windows of each published way to measure perplexity, as plans. No window crosses a document's end."""

from typing import Any, NamedTuple

import numpy as np

from stages.messages import UserError
from stages.windows.plan import NO_PREFIX, Plan, ceil_divide, numbered
from stages.windows.specials import bos_token

WINDOWS = (
    "disjoint",
    "sliding",
    "rolling",
    "second_half",
    "overlapping",
    "passages",
    "documents",
    "replies",
    "choices",
)
_BY_DOCUMENT = ("rolling", "passages", "documents", "replies", "choices")  # where `limit` and intervals count documents
BOS = ("tokenizer", "none", "document", "window")
_TRIED_COUNTS = 41


class _Spans(NamedTuple):
    """Windows `[begin, end)` that score `[first, end)`, counted from the start of their documents."""

    document: np.ndarray
    begin: np.ndarray
    first: np.ndarray
    end: np.ndarray


def plan(
    offsets: np.ndarray,
    windows: str,
    *,
    seqlen: int,
    stride: int | None = None,
    bos: str = "tokenizer",
    specials: dict[str, Any],
    context: np.ndarray | None = None,
    questions: np.ndarray | None = None,
) -> Plan:
    """Cut the documents at `offsets` into windows whose model input is at most `seqlen` tokens.

    Unless `bos` is "tokenizer", the ids hold no special tokens, and the plan adds any BOS as a prefix.
    `context` is, for passages and choices, the number of tokens before each one's target. `questions` has the
    question of each choice.
    """
    _check_seqlen(windows, seqlen)
    offsets = np.asarray(offsets, np.int64)
    lengths = np.diff(offsets)
    context = np.zeros_like(lengths) if context is None else np.asarray(context, np.int64)
    in_every_window = bos == "window" or (windows == "second_half" and bos == "tokenizer" and specials["adds_bos"])

    # A BOS at the head of a document takes up a position, as it does when the tokenizer adds it.
    head = np.full(len(lengths), bos == "document" or (bos == "window" and windows == "second_half"), np.int64)
    if bos == "tokenizer" and windows in ("rolling", "passages", "choices"):
        head = (context == 0).astype(np.int64)  # the harness's prefix token
    sizes = lengths + head

    lead = 0 if in_every_window else 1  # tokens at a window's start that nothing predicts
    if windows == "disjoint":
        spans = _disjoint(sizes, seqlen, lead)
    elif windows == "second_half":
        spans = _second_half(sizes, seqlen, overwritten=in_every_window)
    elif windows in ("documents", "replies"):
        spans = _sliding(sizes, seqlen, seqlen, lead)
    elif windows == "rolling":
        spans = _rolling(sizes, seqlen, lead)
    elif windows in ("passages", "choices"):
        spans = _passages(sizes, context + head, seqlen, lead, questions)
    else:
        spans = _sliding(sizes, seqlen - 1 if windows == "overlapping" else seqlen, stride, lead)

    document, begin, first, end = (column[spans.first < spans.end] for column in spans)
    if len(document) == 0:
        longest = int(lengths.max(initial=0))
        raise UserError(
            f"The evaluation text gives no window to score: its longest document has {longest:,} "
            f"token{'s' * (longest != 1)} and seqlen is {seqlen:,}. Use a longer text or a smaller seqlen."
        )
    shift = head[document]
    prefixed = (begin < shift) | in_every_window
    begin = np.maximum(begin, shift)
    prefix = np.where(prefixed, bos_token(specials), NO_PREFIX) if prefixed.any() else NO_PREFIX
    group = np.unique(document, return_inverse=True)[1] if windows in _BY_DOCUMENT else None
    group = group if questions is None else questions[document]
    return Plan.of(offsets[document] + begin - shift, end - begin, first - begin, prefix, group)


def _check_seqlen(windows: str, seqlen: int) -> None:
    shortest = 3 if windows in ("second_half", "overlapping") else 2
    if seqlen < shortest:
        raise UserError(f"seqlen={seqlen} leaves this protocol nothing to score. Use at least {shortest}.")


def _disjoint(sizes: np.ndarray, length: int, unscored: int) -> _Spans:
    document, number = numbered(sizes // length)
    begin = number * length
    return _Spans(document, begin, begin + unscored, begin + length)


def _second_half(sizes: np.ndarray, length: int, overwritten: bool) -> _Spans:
    """llama.cpp's chunks. Its BOS replaces a chunk's first token, so that token is left out."""
    if sizes.sum() < 2 * length:
        raise UserError(
            f"llama.cpp's protocol needs twice seqlen, {2 * length:,} tokens, and the text has {sizes.sum():,}. "
            "Use a longer text or a smaller seqlen."
        )
    spans = _disjoint(sizes, length, length // 2 + 1)
    return spans._replace(begin=spans.begin + overwritten)


def _sliding(sizes: np.ndarray, length: int, stride: int | None, lead: int) -> _Spans:
    """Each window scores what lies past the end of the one before."""
    stride = length // 2 if stride is None else stride
    if not 1 <= stride <= length:
        raise UserError(
            f"stride={stride} does not fit this protocol's windows of {length:,} tokens. "
            f"Use a stride from 1 to {length}, or a larger seqlen."
        )
    document, number = numbered(1 + ceil_divide(np.maximum(sizes - length, 0), stride))
    begin = number * stride
    first = np.maximum(np.where(number > 0, begin - stride + length, 0), begin + lead)
    return _Spans(document, begin, first, np.minimum(begin + length, sizes[document]))


def _rolling(sizes: np.ndarray, length: int, lead: int) -> _Spans:
    """Each window scores the next `length` tokens, and a short last one reaches back for a full input."""
    document, number = numbered(ceil_divide(np.maximum(sizes - lead, 0), length))
    first = lead + number * length
    end = np.minimum(first + length, sizes[document])
    return _Spans(document, np.maximum(end - length - lead, 0), first, end)


def _passages(sizes: np.ndarray, context: np.ndarray, length: int, lead: int, questions: np.ndarray | None) -> _Spans:
    """One window for each passage or choice. A long passage loses the start of its context."""
    first = np.maximum(context, lead)
    targets = sizes - first
    if targets.max(initial=0) > length:
        longest = targets.argmax()
        what = (
            f"Passage {longest + 1} ends in a word"
            if questions is None
            else f"Question {questions[longest] + 1} has a choice"
        )
        raise UserError(f"{what} of {targets.max():,} tokens, more than seqlen={length}. Use a larger seqlen.")
    if questions is not None and (targets < 1).any():
        raise UserError(
            f"Question {questions[targets.argmin()] + 1} has no context for its first token. Leave bos out."
        )
    return _Spans(np.arange(len(sizes)), np.maximum(sizes - length - lead, 0), first, sizes)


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
    """Pick windows at even distances, as many as fit the share of the budget."""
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
