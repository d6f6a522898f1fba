"""A project, a cache and a remote that the release of format 2 wrote."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import stages
from tests.projects import perplexities, ran, run_here, unpack_format

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The old project's results, oldest first. It is the working directory and the home."""
    unpack_format(2, tmp_path)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("LMSTAGES_HOME")
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("source", ["cache", "remote"])
def test_every_result_opens_whole_with_its_labels_and_in_its_order(expected, source):
    for name in ("model", "sibling", "saved", "corpus", "domains", ".stages"):
        shutil.rmtree(name)
    if source == "remote":
        shutil.rmtree(".dvc/cache")
        run_here("cache", "pull")
    run_here("cache", "verify")
    for result, old in zip(stages.results(superseded=True), expected, strict=True):
        values = result.to_dict()
        assert {key: values[key] for key in old["values"]} == old["values"]
        assert result.nll.tolist() == old["nll"]
    rows = perplexities(run_here("report")).keys()
    assert {"model", "saved", "w8 against by domain", "w4 against by domain", "by domain"} <= rows


def test_a_pickled_result_opens(expected):
    result = pickle.loads(Path("../result.pickle").read_bytes())
    (old,) = (one for one in expected if one["values"]["name"] == "w4")
    assert (result.name, result.tags, result.nll.tolist()) == ("w4", {"bits": 4}, old["nll"])
    assert result.kl_divergence == old["values"]["kl_divergence"]


@pytest.mark.newest  # the old project's tokenizer was saved by transformers 5
@pytest.mark.filterwarnings("ignore:model is compared with itself")
def test_a_reference_that_ran_under_a_patch_is_not_served_again(expected, capsys):
    (polluted,) = stages.results(name="model", reference="model")
    result = stages.perplexity("model", dataset={"path": "corpus"}, reference="model")
    assert polluted.kl_divergence > 0.01 and result.kl_divergence == 0
    assert {"reference", "score"} <= set(ran(capsys.readouterr().err))
    assert [one.kl_divergence for one in stages.results(name="model", reference="model")] == [0]
