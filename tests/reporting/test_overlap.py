import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from stages.reporting.columns import arrange
from stages.reporting.overlap import overlaps
from stages.reporting.write import write_report
from stages.windows.plan import Plan
from tests.reporting.folders import evaluation, sample


def shares(figure, *samples):
    return [(found.of_evaluation, found.of_sample) for found in overlaps(arrange([figure]), list(samples))]


def test_the_warning_gives_both_shares_once_for_all_models(tmp_path):
    figures = [evaluation(tmp_path, "a"), evaluation(tmp_path, "b")]
    leak = sample(tmp_path, [range(1, 32), range(1000, 1031)])
    summary = write_report(figures, [leak], tmp_path / "out")
    warning = "holds 25% of the 13-grams of wikitext2 (gptq, seqlen=32), which make up 50% of its own"
    assert summary.count(warning) == 1
    assert all(warning in (tmp_path / "out" / name).read_text() for name in ("report.html", "table.md"))


def test_twelve_tokens_are_no_overlap_and_thirteen_are(tmp_path):
    figure = evaluation(tmp_path)
    assert shares(figure, sample(tmp_path, [range(1, 13), range(13, 25)])) == []
    assert shares(figure, sample(tmp_path, [range(1, 14)])) == [(1 / 76, 1)]
    assert shares(evaluation(tmp_path, seqlen=4, windows=2), sample(tmp_path, [range(1, 14)])) == []


def test_ids_of_another_tokenizer_are_not_compared(tmp_path):
    assert shares(evaluation(tmp_path), sample(tmp_path, [range(1, 32)], tokenizer="bbbb")) == []


def test_grams_run_on_across_windows_unless_tokens_are_skipped(tmp_path):
    figure = evaluation(tmp_path)
    assert shares(figure, sample(tmp_path, [[*range(25, 32), *range(33, 39)]])) == []
    Plan.of([0, 4, 8, 12], 8, [1, 4, 4, 4]).save(figure.folder / "plan.npy")
    np.save(figure.folder / "targets.npy", np.arange(1, 20))
    sliding = type(figure)(figure.folder, "model", "")
    assert shares(sliding, sample(tmp_path, [range(1, 20)])) == [(1, 1)]


@given(seed=st.integers(0, 1000))
def test_shares_equal_those_from_sets_of_tuples(tmp_path_factory, seed):
    root, rng = tmp_path_factory.mktemp("grams"), np.random.default_rng(seed)
    text, drawn = (rng.choice([0, 50256], shape, p=[0.9, 0.1]) for shape in ((4, 31), (3, 40)))
    figure = evaluation(root)
    np.save(figure.folder / "targets.npy", text.ravel().astype(np.uint16))
    ours, theirs = ([tuple(row[i : i + 13]) for row in rows for i in range(len(row) - 12)] for rows in (text, drawn))
    expected = np.mean([gram in theirs for gram in ours]), np.mean([gram in ours for gram in theirs])
    assert shares(figure, sample(root, drawn)) == [approx(expected)] * bool(expected[0])
