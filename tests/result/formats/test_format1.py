"""A project, a cache and a remote that the release of format 1 wrote."""

import json
import re
import shutil
from pathlib import Path

import pytest

from stages.export.training import ChunkDataset
from tests.projects import ROOT, commands_in, perplexities, perplexity_in, run_here, shell, unpack_format, words_of

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """What the old project holds. It is the working directory and the home."""
    unpack_format(1, tmp_path)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("LMSTAGES_HOME")
    return json.loads((tmp_path / "expected.json").read_text())


def reported():
    """Each row's figures, the lowest first."""
    return {label: sorted(row.values()) for label, row in perplexities(run_here("report")).items()}


def figures(expected):
    old = expected["perplexities"]
    rows = {
        name: sorted(value for key, value in old.items() if key.startswith(name)) for name in old if "," not in name
    }
    return {name: pytest.approx(values, rel=1e-5) for name, values in rows.items()}


@pytest.mark.parametrize("source", ["cache", "remote"])
def test_figures_are_listed_and_reported_without_their_models(expected, source, capsys):
    for name in ("model", "sibling", "stranger", "corpus", ".stages"):
        shutil.rmtree(name)
    if source == "remote":
        shutil.rmtree(".dvc/cache")
        run_here("cache", "pull")
    run_here("cache", "verify")
    run_here("cache", "clean", "--older-than", "0")
    capsys.readouterr()
    run_here("cache", "list")
    listed = re.findall(r"evaluate +model: (\w+)", capsys.readouterr().out)
    assert sorted(listed) == ["model", "sibling", "sibling", "stranger"]
    assert reported() == figures(expected)


def test_figures_that_wrongly_shared_a_column_are_parted(expected):
    table = perplexities(run_here("report"))
    (short,) = table["sibling"].keys() - table["model"].keys()
    assert "eval_windows=2" in short and table["stranger"].keys() == table["model"].keys()


@pytest.mark.newest
def test_work_that_is_redone_is_shown_once_and_beside_the_old(expected):
    run_here("evaluate")
    table = perplexities(run_here("report"))
    assert reported() == figures(expected) and table["stranger"].keys() == table["model"].keys()

    Path("params.yaml").write_text("limit: 1\n")
    for command in commands_in(run_here("report")):
        run_here("evaluate", *words_of(command))
    assert reported() == figures(expected)
    text = (run_here("report") / "table.txt").read_text()
    assert "format" not in text and text.count("evaluate --defaults") == 4


@pytest.mark.newest
def test_an_old_figure_is_marked_once_its_folder_holds_other_weights(expected):
    shutil.copy("sibling/model.safetensors", "model")
    run_here("evaluate")
    rows = reported()
    (marked,) = (label for label in rows if label.startswith("model (superseded"))
    assert rows[marked] == figures(expected)["model"]
    assert rows["model"] == pytest.approx([expected["perplexities"]["sibling"]], rel=1e-5)


def test_a_chunk_folder_loads(expected):
    item = ChunkDataset(Path(".stages/results", expected["chunks"]))[-1]
    assert {name: values.tolist() for name, values in item.items()} == expected["last_chunk"]


@pytest.mark.newest
def test_the_old_graph_is_refused_with_the_step_that_upgrades_it(expected):
    shell("git", "init", "--quiet")
    assert "copy the dvc.yaml" in shell("dvc", "repro", succeeds=False).stderr
    shutil.copy(ROOT / "dvc.yaml", ".")
    shell("dvc", "repro")
    assert perplexity_in(Path("out/evaluate")) == pytest.approx(expected["perplexities"]["model"], rel=1e-5)
    assert reported() == figures(expected)
