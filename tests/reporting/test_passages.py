import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from stages.reporting.charts.profiles import loss_by_position
from stages.reporting.passages import PASSAGES, SPAN, worst_passages, worst_tokens
from stages.windows.plan import Plan
from tests.reporting.folders import Words


def passages(kl, plan, worst=worst_passages):
    """The loss runs against the KL divergence, so a ranking by loss would be the reverse."""
    kl = np.array(kl, np.float32)
    return worst({"kl": kl, "nll": 9 - kl, "reference_nll": np.full_like(kl, 9)}, plan, np.arange(9999), Words("{} "))


def test_passages_and_tokens_come_in_the_order_of_their_kl_with_their_context():
    kl, plan = [1, 0, 0, 0, 0, 3], Plan.of([0, 10, 20], 5, 3, prefix=77)
    first, second = passages(kl, plan)
    assert (first["window"], first["kl"], first["context"]) == (2, 3, "20 21 22 ")
    worst = {"text": "24 ", "nll": 6, "reference_nll": 9, "kl": 3}
    assert first["tokens"] == [{"text": "23 ", "nll": 9, "reference_nll": 9, "kl": 0}, worst]
    assert (second["window"], second["kl"]) == (0, 1)
    first, second = passages(kl, plan, worst_tokens)
    assert first == worst | {"window": 2, "position": 4, "context": "20 21 22 23 "} and second["text"] == "3 "


@pytest.mark.parametrize("worst", [worst_passages, worst_tokens])
def test_a_model_that_differs_only_by_rounding_has_none(worst):
    assert passages([0, 1e-6, 0], Plan.of([0, 2, 4], 2), worst) == []


@given(st.lists(st.integers(1, 150), min_size=1, max_size=5), st.integers(0, 1000))
def test_the_first_is_the_worst_span_and_each_token_keeps_its_own_loss(counts, seed):
    plan = Plan.of(np.arange(len(counts)) * 1000, np.array(counts) + 30, 30)
    ids = [list(range(start + 30, start + 30 + count)) for start, count in zip(plan.start, counts, strict=True)]
    kl = dict(zip(sum(ids, []), np.random.default_rng(seed).integers(0, 4, sum(counts)), strict=True))
    spans = [window[start : start + SPAN] for window in ids for start in range(max(len(window) - SPAN, 0) + 1)]
    found = passages(list(kl.values()), plan)
    assert (found[0]["kl"] if found else 0) == max(0, *(sum(map(kl.get, span)) for span in spans))
    shown = [[int(token["text"]) for token in passage["tokens"]] for passage in found]
    assert len(found) <= PASSAGES and all(span in spans for span in shown)
    assert len(set(sum(shown, []))) == sum(map(len, shown))
    assert all(token["nll"] == 9 - kl[int(token["text"])] for passage in found for token in passage["tokens"])


@given(st.integers(1, 60), st.integers(2, 300), st.booleans())
def test_position_is_the_number_of_tokens_before_the_scored_one(windows, length, prefixed):
    plan = Plan.of(np.arange(windows), length, length // 2, prefix=5 if prefixed else -1)
    context = np.tile(np.arange(length // 2, length) + prefixed, windows)
    positions, losses = loss_by_position(2.0 * context, plan)
    assert losses == approx(2 * positions)
    assert (np.diff(positions) > 0).all() and (len(positions) > 1 or len(context) < 200 or length < 4)
