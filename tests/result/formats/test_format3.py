"""A project, a cache and a remote that the first release of format 3 wrote."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import stages
from stages.export.training import ChunkDataset
from tests.projects import perplexity_in, run_here, shell, unpack_format

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The old project's results, oldest first and the removed last. It is the working directory and the home."""
    unpack_format(3, tmp_path)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("LMSTAGES_HOME")
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("source", ["cache", "remote"])
def test_every_result_opens_whole_and_the_same_ones_stand(expected, source):
    if source == "remote":
        shutil.rmtree(".dvc/cache")
        run_here("cache", "pull")
    run_here("cache", "verify")
    for result, old in zip(stages.results(superseded=True) + stages.results(removed=True), expected, strict=True):
        values = result.to_dict()
        assert {key: values[key] for key in old["values"]} == old["values"]
        assert (result.removed, result.nll.tolist()) == (old["removed"], old["nll"])


def test_its_chunks_open(expected):
    folder = Path("out/train/chunk")
    ids, plan = (stages.load_array(folder, name) for name in ("values", "plan"))
    assert ChunkDataset(folder)[1]["input_ids"].tolist() == ids[plan[0, 1] : plan[0, 1] + plan[1, 1]].tolist() != []


def test_a_pickled_result_opens(expected):
    result = pickle.loads(Path("../result.pickle").read_bytes())
    (old,) = (one for one in expected if one["values"]["name"] == "w4")
    assert (result.name, result.size_bytes, result.nll.tolist()) == ("w4", 4000, old["nll"])


@pytest.mark.newest  # the old project's tokenizer was saved by transformers 5
def test_its_dvc_yaml_and_conf_still_run(expected):
    before = perplexity_in(Path("out/evaluate"))
    shell("git", "init", "--quiet")
    shell("dvc", "repro")
    assert perplexity_in(Path("out/evaluate")) == pytest.approx(before, rel=1e-5)
    assert len(stages.results(name="model")) == 1
