"""Real models on real corpora, against the plain transformers loop, lm-evaluation-harness and the papers."""

import csv
import json

import pytest

import stages
from stages.cli.init import init
from tests.projects import shell

GPT2 = "openai-community/gpt2"


def expected_windows(shared, name):
    return json.loads((shared / f"expected/windows-{name}.json").read_text())


def window_means(folder):
    with (folder / "windows.csv").open() as file:
        return [float(row["mean_nll"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    "name, limit",
    [
        ("gpt2-wikitext2", 2),
        ("pythia-70m-wikitext2", 2),
        ("distilgpt2-ptb_new", 2),
        pytest.param("pythia-70m-wikitext2", None, marks=pytest.mark.whole),
        pytest.param("distilgpt2-ptb_new", None, marks=pytest.mark.whole),
    ],
)
def test_windows_equal_the_plain_loop_s(shared, corpora, name, limit):
    expected = expected_windows(shared, name)
    result = stages.perplexity(expected["model"], dataset=expected["dataset"], limit=limit, dtype="float32")
    means = window_means(result.folder)
    print(
        result, "largest difference:", max(abs(a - b) for a, b in zip(means, expected["window_mean_nll"], strict=False))
    )
    assert means == pytest.approx(expected["window_mean_nll"][:limit], abs=2e-4)


@pytest.mark.whole
def test_the_main_job(shared, corpora, tmp_path):
    init(tmp_path)
    (tmp_path / "params.yaml").write_text("dataset: ptb_new\neval_dataset: wikitext2\ndtype: float32\n")
    print(shell("dvc", "repro", cwd=tmp_path).stderr)
    expected = expected_windows(shared, "gpt2-wikitext2")
    assert window_means(tmp_path / "out/evaluate") == pytest.approx(expected["window_mean_nll"], abs=2e-4)


@pytest.mark.parametrize("index", [0, *(pytest.param(index, marks=pytest.mark.whole) for index in range(1, 5))])
def test_figures_equal_the_harness_s(shared, corpora, index):
    expected = json.loads((shared / "expected/lm_eval.jsonl").read_text().splitlines()[index])
    model, task, limit = (expected.pop(key) for key in ("model", "task", "limit"))
    settings = {"dataset": "wikitext2", "protocol": "lm_eval"} if task == "wikitext" else {"dataset": task}
    metrics = stages.perplexity(model, limit=limit, dtype="float32", **settings).metrics
    found = {name: metrics[{"acc": "accuracy"}.get(name, name)] for name in expected}
    print(found, expected)
    assert found == pytest.approx(expected, rel=3e-4)


@pytest.mark.whole
@pytest.mark.parametrize(
    "settings, published",
    [
        ({"dataset": "lambada_openai"}, {"accuracy": "0.3256", "perplexity": "40.06"}),
        ({"protocol": "lm_eval"}, {"word_perplexity": "37.37"}),
        ({"protocol": "sliding", "stride": 1024}, {"perplexity": "29.94"}),
    ],
    ids=["lambada", "lm_eval", "sliding"],
)
def test_gpt2_gives_its_published_figures(corpora, settings, published):
    metrics = stages.perplexity(GPT2, dtype="float32", **settings).metrics
    print(metrics)
    assert {name: f"{metrics[name]:#.4g}" for name in published} == published
