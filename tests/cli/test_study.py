"""The project that `lmstages init --study` writes, under the real DVC, with a tiny model."""

import re
import shutil

import pytest
import yaml

from tests.cli.test_dvc import commit, computed, dvc
from tests.projects import contents, perplexities, ran, run_here, shell


def edit_params(**values):
    with open("params.yaml") as file:
        params = yaml.safe_load(file)
    with open("params.yaml", "w") as file:
        yaml.safe_dump(params | values, file)


def cells(done):
    return sorted(name for name in computed(done) if name != "report")


@pytest.fixture
def study(pristine, tmp_path, monkeypatch):
    monkeypatch.chdir(run_here("init", str(tmp_path / "paper"), "--study"))
    monkeypatch.delenv("LMSTAGES_HOME")
    shutil.copytree(pristine / "model", "original")
    edit_params(original="original", calibration=["prose"], bits=[2, 4], seeds=[0], nsamples=4, seqlen=32, budget=256)
    return tmp_path / "paper"


def test_a_study_reruns_only_new_cells_and_git_and_dvc_move_its_table(study, tmp_path):
    dvc("remote", "add", "--default", "team", tmp_path / "remote")
    dvc("repro")
    table = {name: list(row.values()) for name, row in perplexities(study / "table").items()}
    assert list(table) == ["original", "prose-w2", "prose-w4"]
    assert abs(table["prose-w4"][0] - table["original"][0]) < abs(table["prose-w2"][0] - table["original"][0])
    commit()
    first = contents(study / "table")

    edit_params(seeds=[0, 1])
    new = ["compress@prose-2-1", "compress@prose-4-1", "evaluate@prose-2-1", "evaluate@prose-4-1", "sample@prose-1"]
    done = dvc("repro")
    assert cells(done) == new and ran(done.stderr).count("score") == 2 and "reference" not in ran(done.stderr)
    assert list(perplexities(study / "table")) == list(table) and contents(study / "table") != first
    assert list((study / "table/figures").glob("perplexity-by-bits-*.pdf"))
    commit()
    dvc("push")
    second = contents(study / "table")

    clone = tmp_path / "clone"
    shell("git", "clone", "--quiet", study, clone)
    dvc("pull", cwd=clone)
    done = dvc("repro", "--force", "--single-item", "report", cwd=clone)
    assert cells(done) == [] and ran(done.stderr) == [] and contents(clone / "table") == second
    assert computed(dvc("repro", cwd=clone)) == []
    written = b"".join(contents(study / "results").values()) + b"".join(second.values())
    assert str(tmp_path).encode() not in written

    script = study / "compress.py"  # an edit is tried, and abandoned
    script.write_text(script.read_text().replace("2**bits - 1", "2**bits"))
    dvc("repro", "evaluate@prose-2-1")
    shell("git", "checkout", "--quiet", "--force", "HEAD~1")
    dvc("checkout")
    assert contents(study / "table") == first
    dvc("repro", "--force", "--single-item", "report")
    assert contents(study / "table") == first


def test_the_study_s_commands_need_no_shell(study):
    for stage in yaml.safe_load((study / "dvc.yaml").read_text())["stages"].values():
        assert not re.search(r"[|&;<>`*$]", re.sub(r"\$\{[\w.]+}", "", stage["cmd"]))
