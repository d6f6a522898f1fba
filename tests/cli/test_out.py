"""Folders that `--out` writes, and the commands that read them."""

import json
import re
import shutil
from pathlib import Path

import pytest

import stages
from tests.projects import contents, perplexities, run_here, write_model

pytestmark = pytest.mark.usefixtures("no_charts")


def refusal(*words):
    with pytest.raises(SystemExit) as end:
        run_here(*words)
    return end.value.code if isinstance(end.value.code, int) else " ".join(end.value.code.split())


@pytest.mark.parametrize("stage", ["tokenizer", "download", "detokenize", "tokenize", "chunk", "sample", "score"])
def test_a_stage_copies_its_output(project, stage):
    words = ["role=train"] * (stage not in ("tokenizer", "sample", "score"))
    assert run_here(stage, *words, "--out", "mine") == project / "mine"
    copied = contents(project / "mine")
    assert copied.pop(Path(".lmstages.json")) and copied == contents(run_here(stage, *words))


def test_a_sweep_gets_a_subfolder_for_each_value(project):
    run_here("sample", "seed=0,1", "--out", "mine")
    assert sorted(path.name for path in (project / "mine").glob("[!.]*")) == ["seed=0", "seed=1"]


@pytest.mark.parametrize("words", [["sample"], ["evaluate"], ["compare", "a", "b"]])
def test_a_folder_that_is_not_ours_is_left_alone(project, words, steps):
    before = contents(project / "corpus")
    assert "no --out wrote that folder" in refusal(*words, "--out", "corpus")
    assert "is a file" in refusal(*words, "--out", "corpus/train.txt")
    assert contents(project / "corpus") == before and steps() == []


def test_our_folder_is_replaced_but_for_what_the_user_put_there(project):
    run_here("evaluate", "--out", "mine")
    (project / "mine/notes.txt").write_text("mine")
    run_here("sample", "--out", "mine")
    names = {path.name for path in (project / "mine").iterdir()}
    assert {"notes.txt", "input_ids.npy"} <= names and not {"results.json", "metrics.json", "corpus"} & names


def test_a_report_overwrites_no_file_of_the_user_s(project):
    run_here("evaluate")
    Path("paper").mkdir()
    Path("paper/table.tex").write_text("by hand")
    assert "table.tex" in refusal("report", "--out", "paper")
    assert Path("paper/table.tex").read_text() == "by hand"


def test_a_folder_of_results_is_whole_in_any_home_and_holds_no_time_or_path(project, tmp_path, monkeypatch):
    words = ["evaluate", str(project / "sibling"), f"reference={project / 'model'}", f"dataset.path={project}/corpus"]
    run_here(*words, "tags.bits=4", "--out", "first")
    (kept,) = stages.results()
    losses = kept.nll.tolist()
    assert str(tmp_path).encode() not in b"".join(contents(project / "first").values())
    assert json.loads(Path("first/metrics.json").read_text()) == {
        name: kept.metrics[name] for name in ("perplexity", "kl_divergence", "top1_agreement")
    }
    for name in (".dvc/cache", ".stages"):
        shutil.rmtree(name)
    run_here(*words, "tags.bits=4", "--out", "second")
    assert contents(project / "first") == contents(project / "second")

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "home"))
    shutil.copytree(project / "first", "moved")
    shutil.rmtree(project)
    (result,) = stages.load_results("moved")
    assert (result.name, result.tags, result.nll.tolist()) == ("sibling", {"bits": 4}, losses)
    assert list(perplexities(run_here("report", "moved", "--out", "table"))) == ["model", "sibling"]
    assert stages.results() == []


def test_a_changed_or_foreign_folder_is_refused(project):
    run_here("evaluate", "--out", "mine")
    next(Path("mine").glob("*/metrics.json")).write_text("{}")
    assert "has been changed" in refusal("report", "mine")
    assert "has no results.json" in refusal("report", "corpus")
    assert "dvc pull" in refusal("report", "absent")


def test_a_report_on_folders_has_those_and_no_other_result(project):
    run_here("evaluate", "model", "--out", "mine")
    run_here("evaluate", "sibling")
    assert list(perplexities(run_here("report", "mine"))) == ["model"]


def test_compare_is_a_paired_gate(project, capsys):
    run_here("evaluate", "model", "reference=model", "--out", "good")
    run_here("evaluate", "sibling", "reference=model", "--out", "bad")
    run_here("compare", "good", "bad", "--require", "kl_difference_low<=0", "--out", "gate")
    (found,) = json.loads(Path("gate/metrics.json").read_text()).values()
    assert found["kl_difference"] == -stages.load_results("bad")[0].kl_divergence
    capsys.readouterr()
    assert refusal("compare", "bad", "good", "--require", "kl_difference_low<=0") == 3
    assert "kl_difference_low<=0 is not met" in capsys.readouterr().err
    assert refusal("compare", "good", "bad", "--require", "accuracy_difference>=0") == 3  # a text has no accuracy
    assert "names no metric" in refusal("compare", "good", "bad", "--require", "perplexity<=1")


def test_seeds_are_averaged_under_short_names_and_compared_as_means(project, capsys):
    for number, (bits, seed) in enumerate([(4, 0), (4, 1), (3, 0), (3, 1)]):
        write_model(project / f"m{number}", seed=number + 2)
        tags = ["tags.study=main", f"tags.bits={bits}", "tags.calib=ptb", f"tags.seed={seed}"]
        run_here("evaluate", f"m{number}", f"name=w{bits}-ptb", *tags)
    table = run_here("report", "--over", "seed", "--tags", "bits")
    assert list(perplexities(table)) == ["w4-ptb", "w3-ptb"]
    assert re.search(r"^model +bits .*\n.*\nw4-ptb +4 ", (table / "table.txt").read_text(), re.MULTILINE)
    capsys.readouterr()
    run_here("compare", "w4-ptb", "w3-ptb")
    mean = sum(one.perplexity for one in stages.results(name="w4-ptb")) / 2
    printed = capsys.readouterr().out
    assert "w4-ptb (mean of 2)" in printed and f"{mean:.2f}" in printed


def test_a_typed_dataset_wins_over_the_one_in_params_yaml(project):
    with open("params.yaml", "a") as file:
        file.write("eval_dataset: pydocs\n")
    run_here("evaluate", "dataset.path=corpus", "limit=2")
    assert [one.settings["dataset"] for one in stages.results()] == ["corpus"]
