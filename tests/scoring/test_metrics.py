import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from stages.scoring.metrics import summarize, t_percentile
from stages.windows.plan import Plan


def figures(nll, text=None, group=None, unit="token", accuracy_name=None, glm=None, **others):
    """The metrics of arrays given window by window."""
    counts = np.array([len(window) for window in nll])
    plan = Plan.of(np.zeros(len(nll)), counts + 1, group=group)
    arrays = {name: np.concatenate(windows) for name, windows in {"nll": nll, **others}.items()}
    arrays = {name: array if array.dtype == bool else array.astype(np.float32) for name, array in arrays.items()}
    text = np.stack([4 * counts, counts], axis=1) if text is None else np.array(text)
    return summarize(arrays, plan, text.astype(float), unit=unit, accuracy_name=accuracy_name, glm=glm)


def test_windows_weigh_by_the_tokens_they_score():
    assert figures([[2, 2, 2], [3, 3, 3]])["perplexity"] == approx(12.1825, abs=1e-4)
    metrics = figures([[1, 1, 1], [2, 2], [2, 2], [2, 2]])
    assert metrics["perplexity"] == approx(math.exp(15 / 9))
    assert (metrics["loss"], metrics["tokens_scored"], metrics["windows"]) == (approx(15 / 9), 9, 4)


def test_each_unit_has_its_own_name():
    metrics = figures([[math.log(16)] * 8], text=[[16, 4]])
    assert metrics["perplexity"] == approx(16)
    assert metrics["word_perplexity"] == approx(256)
    assert metrics["byte_perplexity"] == approx(4)
    assert metrics["bits_per_byte"] == approx(2)
    assert (metrics["bytes_scored"], metrics["words_scored"]) == (16, 4)


def test_lambada_is_per_passage_and_needs_the_whole_word():
    metrics = figures([[1, 2], [1]], unit="passage", accuracy_name="accuracy", correct=[[False, True], [True]])
    assert metrics["perplexity"] == approx(math.exp(2))
    assert metrics["token_perplexity"] == approx(math.exp(4 / 3))
    assert metrics["accuracy"] == 0.5


def test_last_token_accuracy_is_not_called_accuracy():
    assert figures([[1, 2]], unit="passage", accuracy_name="accuracy", correct=[[False, True]])["accuracy"] == 0
    metrics = figures([[2]], unit="passage", accuracy_name="last_token_accuracy", correct=[[True]])
    assert metrics["last_token_accuracy"] == 1 and "accuracy" not in metrics


def test_glm_divides_by_the_whole_text_and_caps_the_loss():
    metrics = figures([[3, 3], [3, 3]], glm={"tokens": 7, "words": 5})
    assert metrics["glm_perplexity"] == approx(7.3891, abs=1e-4)
    assert metrics["adjusted_perplexity"] == approx(20.0855, abs=1e-4)
    assert metrics["perplexity"] == approx(math.exp(3))
    assert figures([[50, 50]], glm={"tokens": 3, "words": 2})["adjusted_perplexity"] == approx(math.exp(20))
    assert "adjusted_perplexity" not in figures([[1, 1]], glm={"tokens": 3, "words": 1})


def test_comparison():
    metrics = figures(
        [[2, 2], [4, 4, 3]],
        reference_nll=[[1, 2], [2, 2, 3]],
        kl=[[0, 1], [2, 3, 4]],
        agree=[[True, False], [True, True, True]],
    )
    assert metrics["reference_perplexity"] == approx(math.exp(2))
    assert metrics["perplexity_ratio"] == approx(math.e)
    assert metrics["top1_agreement"] == approx(0.8)
    assert [metrics[key] for key in ("kl_divergence", "kl_p50", "kl_p90", "kl_max")] == approx([2, 2, 3.6, 4])


def test_the_paired_interval_sees_a_gap_that_separate_intervals_hide():
    rng = np.random.default_rng(0)
    reference = rng.uniform(1, 5, (40, 1)) + np.zeros(8)
    nll = reference + rng.normal(0.01, 0.01, reference.shape)
    metrics = figures(nll, reference_nll=reference, kl=0 * nll, agree=nll > 0)
    assert metrics["perplexity_low"] < metrics["reference_perplexity"] < metrics["perplexity_high"]
    assert 1.005 < metrics["perplexity_ratio_low"] < metrics["perplexity_ratio_high"] < 1.015


def test_the_interval_is_that_of_windows_not_of_tokens():
    means = np.random.default_rng(0).normal(3, 0.5, 400)
    metrics = figures(np.repeat(means, 50).reshape(400, 50))
    assert metrics["loss_high"] - metrics["loss_low"] == approx(2 * 1.96 * means.std() / 20, rel=0.1)
    assert metrics["perplexity_low"] == approx(math.exp(metrics["loss_low"]))


@pytest.mark.parametrize("degrees, value", [(1, 12.7062), (9, 2.2622), (10, 2.2281), (29, 2.0452), (1000, 1.9623)])
def test_student_s_percentiles(degrees, value):
    assert t_percentile(degrees) == approx(value, abs=2e-4)


def coverage(means, count, trials=2000):
    """How often the interval from `count` random windows holds the figure of them all."""
    rng, whole, held = np.random.default_rng(0), math.exp(np.mean(means)), 0
    for _ in range(trials):
        metrics = figures(rng.choice(means, count, replace=False)[:, None])
        held += metrics["perplexity_low"] <= whole <= metrics["perplexity_high"]
    return held / trials


@pytest.mark.parametrize("count", [2, 4, 8, 30])
def test_intervals_cover_on_made_up_windows(count):
    assert 0.92 <= coverage(np.random.default_rng(1).gamma(100, 0.03, 1000), count, trials=500) <= 0.98


@pytest.mark.parametrize("name", ["gpt2-wikitext2", "pythia-70m-wikitext2", "distilgpt2-ptb_new"])
@pytest.mark.parametrize("count", [2, 4, 8, 30])
def test_intervals_cover_on_real_windows(shared, name, count):
    assert (
        coverage(json.loads((shared / f"expected/windows-{name}.json").read_text())["window_mean_nll"], count) >= 0.92
    )


def test_an_accuracy_of_zero_still_has_an_interval():
    metrics = figures([[1]] * 8, unit="passage", accuracy_name="accuracy", correct=[[False]] * 8)
    assert (metrics["accuracy_low"], metrics["accuracy_high"]) == (approx(0, abs=1e-9), approx(0.3244, abs=1e-4))


def test_windows_of_a_group_are_drawn_together():
    together, alone = figures([[1], [5], [2], [5]], group=[0, 0, 7, 7]), figures([[1, 5], [2, 5]])
    assert (together["loss_low"], together["loss_high"]) == (alone["loss_low"], alone["loss_high"])


def test_groups_that_tie_give_no_interval_of_zero_width():
    assert "loss_low" not in figures([[1, 5], [5, 1]])


def test_a_single_group_has_no_interval():
    assert not [key for key in figures([[1], [2]], group=[0, 0]) if key.endswith(("_low", "_high"))]


@pytest.mark.filterwarnings("error")
def test_overflow_and_text_without_words_stay_valid_json():
    metrics = figures([[5] * 400, [6] * 400, [1]], text=[[1200, 1], [1200, 1], [1, 0]])
    assert json.loads(json.dumps(metrics, allow_nan=False))["word_perplexity"] is None
    assert metrics["word_perplexity_high"] is None and metrics["perplexity"] < 300
    assert "word_perplexity" not in figures([[1], [2]], text=[[1, 0], [1, 0]])


def test_small_losses_survive_beside_a_large_one():
    assert figures([[2**24, 1, 1, 1]])["loss"] == (2**24 + 3) / 4


@given(st.lists(st.lists(st.floats(0, 16, width=32), min_size=1, max_size=6), min_size=2, max_size=8))
def test_figures_equal_the_plain_sums_and_repeat(nll):
    metrics = figures(nll)
    losses = sum(nll, [])
    assert metrics["perplexity"] == approx(math.exp(math.fsum(losses) / len(losses)), rel=1e-12)
    assert metrics["bits_per_byte"] == approx(math.fsum(losses) / (4 * len(losses) * math.log(2)))
    assert 0 <= metrics.get("loss_low", 0) <= metrics["loss"] <= metrics.get("loss_high", 16)
    assert figures(nll) == metrics
