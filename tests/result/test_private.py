"""Nothing leaves a home that its user did not mean to share: no removed result's text, and no path."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from tests.models.plain import evaluate
from tests.projects import contents, perplexity_in, prose, ran, run_here, words_of
from tests.scoring.ggufs import write_llama

pytestmark = [pytest.mark.usefixtures("no_charts"), pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]
SECRET = prose(200, 7)


def holds_the_secret(folder):
    """Whether any file has a stretch of the secret, as text, as ids or as a passage."""
    ids = AutoTokenizer.from_pretrained("llama")(SECRET).input_ids
    forms = [SECRET[40:80].encode(), *(np.array(ids[2:12], kind).tobytes() for kind in (np.uint16, np.int64))]
    files = contents(folder).values()
    return any(form in content for content in files for form in forms)


@pytest.fixture
def private(work, enter):
    """A result on a secret text, and one on a public text."""
    home = enter("mine")
    Path("secret.txt").write_text(SECRET)
    reference = write_llama("original", seed=1)
    evaluate("llama", reference=reference, name="public")
    stages.calibration({"path": "secret.txt"}, "llama", 16, 32)
    evaluate("llama", reference=reference, name="private", dataset={"path": "secret.txt"})
    assert holds_the_secret(home)
    return home


def test_the_text_of_a_removed_result_is_not_pushed(private, enter, tmp_path, capsys):
    run_here("results", "remove", "private"), run_here("cache", "push")
    assert not holds_the_secret(tmp_path / "remote") and b"private" not in b"".join(
        contents(tmp_path / "remote").values()
    )
    enter("theirs"), run_here("cache", "pull"), run_here("cache", "verify"), capsys.readouterr()
    evaluate("llama", reference="original", name="public")
    assert ran(capsys.readouterr().err) == [] and stages.results(removed=True) == []

    enter("mine"), run_here("results", "restore", "private"), run_here("cache", "push")
    assert holds_the_secret(tmp_path / "remote")


def test_a_purge_deletes_the_text_and_spares_other_results(private, capsys):
    run_here("report"), run_here("results", "remove", "private", "--purge"), run_here("cache", "verify")
    assert not holds_the_secret(private)
    with pytest.raises(SystemExit, match="were purged"):
        run_here("results", "restore", "private")
    capsys.readouterr()
    assert len(evaluate("llama", reference="original", name="public").nll) and ran(capsys.readouterr().err) == []
    again = evaluate("llama", reference="original", name="private", dataset={"path": "secret.txt"})
    again.remove(), again.restore()
    assert len(stages.results(name="private")[0].nll)


def test_no_shared_file_has_a_path_and_a_card_s_commands_give_its_numbers(project, tmp_path, monkeypatch):
    (project / ".dvc/config").write_text(f"[core]\nremote = t\n['remote \"t\"']\nurl = {tmp_path}/remote\n")
    shutil.copytree("sibling", tmp_path / "models/it's q4")
    Path("my data").mkdir()
    Path("my data/a.jsonl").write_text(json.dumps({"text": SECRET, "context": "A note names this file."}))
    Path("my data/notes.pdf").touch()
    words = [f"reference={project / 'model'}", "dataset.eval_split=all"]
    monkeypatch.chdir("my data")
    run_here("evaluate", str(tmp_path / "models/it's q4"), f"dataset.path={project}/my data", *words, "--out", "../one")
    monkeypatch.chdir(project)
    sources = f"dataset.sources=[{{path:'{project}/corpus'}},{{path:'{project}/my data/a.jsonl'}}]"
    run_here("evaluate", str(project / "sibling"), "dataset=mixture", sources, words[0])
    by_command = {perplexity_in(one.folder) for one in stages.results()}
    in_memory = AutoModelForCausalLM.from_pretrained(project / "model")
    stages.perplexity(project / "sibling", dataset=project / "corpus", reference=in_memory, name="from Python")
    typed = [one.name for one in stages.results()]
    stages.build("report", model=project / "model", dataset=project / "corpus")

    report = run_here("report", "--out", "table")
    run_here("cache", "push"), run_here("cache", "pull")
    for folder in (report, project / "one", tmp_path / "remote"):
        assert [name for name, content in contents(folder).items() if str(tmp_path).encode() in content] == []
    assert [one.name for one in stages.results()][:3] == typed and str(project / "sibling") in typed
    commands = [line for line in (report / "model_card.md").read_text().splitlines() if " reference=" in line]
    commands = {line for line in commands if line.startswith("lmstages ")}
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "elsewhere"))
    assert {perplexity_in(run_here("evaluate", *words_of(line))) for line in commands} == by_command
    assert len(commands) == 2 and "'\"'\"'" not in "".join(commands)
