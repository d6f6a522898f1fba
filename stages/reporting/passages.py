"""The tokens, and the stretches of text, at which a model is furthest from its reference."""

from typing import Any

import numpy as np

from stages.tokens.decoder import Decoder
from stages.windows.plan import Plan

PASSAGES = 5
SPAN = 48  # scored tokens in a passage, at most
SHOWN = 72  # with the context before them
TOKENS, TOKEN_CONTEXT = 10, 16
ROUNDING = 1e-5  # the KL divergence between two runs of one model


def worst_tokens(arrays: dict[str, np.ndarray], plan: Plan, ids: np.ndarray, decoder: Decoder) -> list[dict[str, Any]]:
    """The tokens with the largest KL divergence, worst first, each after a little of its context."""
    window_ends, found = np.cumsum(plan.scored), []
    for token in np.argsort(-arrays["kl"], kind="stable")[:TOKENS]:
        index = int(np.searchsorted(window_ends, token, "right"))
        stop = plan.start[index] + plan.length[index] - (window_ends[index] - token - 1)
        *context, text = decoder.pieces(ids[max(stop - TOKEN_CONTEXT, plan.start[index]) : stop])
        if arrays["kl"][token] > ROUNDING:
            place = {"window": index, "position": int(stop - 1 - plan.start[index])}
            found.append(place | {"context": "".join(context)} | _token(text, arrays, token))
    return found


def _token(text: str, arrays: dict[str, np.ndarray], index: int) -> dict[str, Any]:
    return {"text": text} | {name: round(float(arrays[name][index]), 4) for name in ("nll", "reference_nll", "kl")}


def worst_passages(
    arrays: dict[str, np.ndarray], plan: Plan, ids: np.ndarray, decoder: Decoder
) -> list[dict[str, Any]]:
    """The passages with the most KL divergence, worst first. None overlaps another or leaves its window."""
    running = np.r_[0, np.cumsum(arrays["kl"], dtype=np.float64)]
    window = np.repeat(np.arange(len(plan)), plan.scored)
    window_ends = np.cumsum(plan.scored)
    starts = np.arange(len(window))
    ends = starts + np.minimum(plan.scored, SPAN)[window]
    sums = np.where(ends <= window_ends[window], running.take(ends, mode="clip") - running[starts], 0)

    passages: list[dict[str, Any]] = []
    while len(passages) < PASSAGES and sums.max() > ROUNDING * SPAN:
        start = int(sums.argmax())
        end, index = ends[start], window[start]
        stop = plan.start[index] + plan.length[index] - (window_ends[index] - end)
        pieces = decoder.pieces(ids[max(stop - SHOWN, plan.start[index]) : stop])
        context = len(pieces) - (end - start)
        tokens = [_token(text, arrays, token) for token, text in enumerate(pieces[context:], start)]
        kl = round(float(sums[start]), 4)
        place = {"window": int(index), "position": int(stop - len(tokens) - plan.start[index])}
        passages.append(place | {"kl": kl, "context": "".join(pieces[:context]), "tokens": tokens})
        sums[(starts < end) & (ends > start)] = 0
    return passages
