import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import stages
from stages.result import overlap
from stages.windows.plan import Plan
from tests.reporting.folders import evaluation, plain, sample, written
from tests.scoring.tiny import tiny


def shares(result, *samples):
    (result,) = overlap.with_overlaps([result], map(overlap.Sample.of_folder, samples))
    return [(found["of_text"], found["of_sample"]) for found in result.overlaps]


def test_every_format_gives_both_shares_once_for_all_models(tmp_path, no_charts):
    leak = sample(tmp_path, [range(1, 32), range(1000, 1031)])
    files = written(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b"), samples=[leak])
    note = "holds 25% of this text's 13-grams, which make up 50% of its own"
    assert {name: plain(text).count(note) for name, text in files.items()} == dict.fromkeys(files, 1) | {
        "results.csv": 2
    }


def test_twelve_tokens_are_no_overlap_and_thirteen_are(tmp_path):
    result = evaluation(tmp_path)
    assert shares(result, sample(tmp_path, [range(1, 13), range(13, 25)])) == []
    assert shares(result, sample(tmp_path, [range(1, 14)])) == [(1 / 76, 1)]
    assert shares(evaluation(tmp_path, seqlen=4, windows=2), sample(tmp_path, [range(1, 14)])) == []


def test_ids_of_another_tokenizer_are_not_compared(tmp_path):
    assert shares(evaluation(tmp_path), sample(tmp_path, [range(1, 32)], tokenizer="bbbb")) == []


def test_indentation_is_no_overlap(tmp_path):
    indented = np.where(np.arange(124) % 31 < 20, 220, np.arange(124))
    other = np.where(indented == 220, 220, indented + 1000).reshape(4, 31)
    assert shares(evaluation(tmp_path, arrays={"targets": indented}), sample(tmp_path, other)) == []


def test_grams_run_on_across_windows_unless_tokens_are_skipped(tmp_path):
    assert shares(evaluation(tmp_path), sample(tmp_path, [[*range(25, 32), *range(33, 39)]])) == []
    sliding = evaluation(tmp_path, plan=Plan.of([0, 4, 8, 12], 8, [1, 4, 4, 4]), arrays={"targets": np.arange(1, 20)})
    assert shares(sliding, sample(tmp_path, [range(1, 20)])) == [(1, 1)]


@given(seed=st.integers(0, 1000))
def test_shares_equal_those_from_sets_of_tuples(tmp_path_factory, seed):
    root, rng = tmp_path_factory.mktemp("grams"), np.random.default_rng(seed)
    text, drawn = (np.where(rng.random(shape) < 0.9, np.arange(shape[1]) % 13, 50256) for shape in ((4, 31), (3, 40)))
    ours, theirs = ([tuple(row[i : i + 13]) for row in rows for i in range(len(row) - 12)] for rows in (text, drawn))
    expected = np.mean([gram in theirs for gram in ours]), np.mean([gram in ours for gram in theirs])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "is_varied", lambda ids: np.ones(ids[..., 12:].shape, bool))
        found = shares(evaluation(root, arrays={"targets": text.ravel().astype(np.uint16)}), sample(root, drawn))
    assert found == [approx(expected)] * bool(expected[0])


def test_the_default_run_has_no_overlap(tmp_path, monkeypatch):
    """GPT-2 makes a token of each space, so Python's docs share many runs of indentation."""
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path))
    stages.build("sample")
    model = tiny(vocab_size=50257, max_position_embeddings=256, bos_token_id=50256, eos_token_id=50256)
    result = stages.perplexity(model, "openai-community/gpt2", "pydocs", name="default")
    assert result.notes == []
