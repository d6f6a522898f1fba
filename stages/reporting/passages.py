"""The stretches of text on which a model loses most to its reference."""

from typing import Any

import numpy as np

from stages.tokens.decoder import Decoder
from stages.windows.plan import Plan

PASSAGES = 5
SPAN = 48  # scored tokens in a passage, at most
SHOWN = 72  # with the context before them
ROUNDING = 1e-3  # nats by which two runs of one model may differ


def worst(arrays: dict[str, np.ndarray], plan: Plan, ids: np.ndarray, decoder: Decoder) -> list[dict[str, Any]]:
    """The passages with the most extra loss, worst first. None overlaps another or leaves its window."""
    running = np.r_[0, np.cumsum(np.asarray(arrays["nll"], np.float64) - arrays["reference_nll"])]
    window = np.repeat(np.arange(len(plan)), plan.scored)
    window_ends = np.cumsum(plan.scored)
    starts = np.arange(len(window))
    ends = starts + np.minimum(plan.scored, SPAN)[window]
    excess = np.where(ends <= window_ends[window], running.take(ends, mode="clip") - running[starts], 0)

    passages: list[dict[str, Any]] = []
    while len(passages) < PASSAGES and excess.max() > ROUNDING:
        start = excess.argmax()
        end, index = ends[start], window[start]
        stop = plan.start[index] + plan.length[index] - (window_ends[index] - end)
        pieces = decoder.pieces(ids[max(stop - SHOWN, plan.start[index]) : stop])
        context = len(pieces) - (end - start)
        losses = zip(pieces[context:], arrays["nll"][start:end], arrays["reference_nll"][start:end], strict=True)
        passages.append(
            {
                "window": int(index),
                "excess": round(float(excess[start]), 4),
                "context": "".join(pieces[:context]),
                "tokens": [
                    {"text": text, "nll": round(float(nll), 4), "reference_nll": round(float(reference), 4)}
                    for text, nll, reference in losses
                ],
            }
        )
        excess[(starts < end) & (ends > start)] = 0
    return passages
