import csv
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import stages
from stages import build
from stages.cli.help import MAIN_COMMANDS, STAGE_COMMANDS
from stages.config.schema import KEYS
from tests.projects import command, folder_of, ran, run_here, shell

pytestmark = pytest.mark.usefixtures("project")


def test_the_command_line_wins_over_params_and_shares_the_api_s_cache(settings):
    folder = build("sample", **settings | {"nsamples": 3})
    done = command("sample", "nsamples=3")
    assert (folder_of(done), ran(done.stderr)) == (folder, [])
    assert "nsamples: 3" in done.stderr


def test_a_repeated_command_imports_nothing_heavy(settings):
    build("evaluate", **settings)
    command("evaluate")
    imported = shell(sys.executable, "-X", "importtime", "-m", "stages.evaluate").stderr.split()
    assert not {"torch", "transformers", "hydra", "dvc", "pyarrow", "huggingface_hub"} & set(imported)


def test_help_and_cfg():
    assert "ptb_new" in command("sample", "--help-all").stdout
    config = yaml.safe_load(command("sample", "--cfg", "job", "seed=7").stdout)
    assert (config["seed"], config["dataset"]["path"]) == (7, "corpus")


@pytest.mark.parametrize(
    "word, message",
    [("sed=1", "Did you mean seed"), ("dataset.path=nowhere", "nowhere"), ("model=./a/b/c", "not a folder")],
)
def test_a_mistake_ends_with_a_message(word, message):
    done = command("sample", word, succeeds=False)
    assert message in done.stderr and done.stdout == ""


def test_a_sweep_and_its_report_whose_commands_reproduce_it(project):
    sweep = command("evaluate", "-m", "model=model,sibling", "seqlen=16,64,32", succeeds=False)
    assert "2 of 6 runs failed" in sweep.stderr
    report = folder_of(command("report"))
    rows = list(csv.reader((report / "table.csv").read_text("utf-8-sig").splitlines()))
    assert {"model", "sibling"} <= {row[0] for row in rows[1:]}
    commands = [line for line in (report / "table.txt").read_text().splitlines() if line.startswith("lmstages")]
    (project / "params.yaml").write_text("")
    again = [command(*shlex.split(line)[1:]) for line in commands]
    assert sorted(str(folder_of(done)) for done in again) == sorted(sweep.stdout.split())


def test_after_download_a_hub_model_needs_no_network(project, tmp_path):
    words = ["dataset=pydocs", "model=distilbert/distilgpt2"]
    command("download", *words, HF_HOME=tmp_path / "hub")
    for answer in (project / ".stages/asked").iterdir():
        answer.unlink()  # as it is an hour later
    done = command("sample", *words, HF_HOME=tmp_path / "hub", HF_HUB_OFFLINE=1)
    assert ran(done.stderr) == ["detokenize@train", "tokenize@train", "chunk@train", "sample"]


@pytest.fixture
def quiet(monkeypatch):
    monkeypatch.delenv("LMSTAGES_VERBOSE")


@pytest.mark.parametrize("name", [*MAIN_COMMANDS, *STAGE_COMMANDS])
def test_help_fits_a_screen_and_has_two_examples(name):
    lines = command(name, "--help").stdout.splitlines()
    assert len(lines) <= 25 and max(map(len, lines)) <= 80
    assert sum(line.startswith(f"  lmstages {name} ") for line in lines) == 2
    assert f"  {name} " in command("--help").stdout


def test_every_key_is_one_flag_away_and_the_version_is_printed():
    text = command("evaluate", "--help-all").stdout
    assert max(map(len, text.splitlines())) <= 80
    assert all(f"\n  {key}" in text.replace("'", "") for key in KEYS if not key.startswith("eval_dataset."))
    assert command("--version").stdout == f"lmstages {stages.__version__}\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["evaluate", "--model", "x"], "Write model=x."),
        (["sample", "--dataset.path=a.txt"], "Write dataset.path=a.txt."),
        (["evalute"], "Did you mean evaluate?"),
        (["evaluate", "model", "model=sibling"], "model= is set too"),
        (["evaluate", "--resolve"], "does not take --resolve"),
    ],
)
def test_a_mistyped_command_is_told_what_to_write(words, message):
    assert message in command(*words, succeeds=False).stderr


def test_evaluate_takes_models_by_position_and_prints_only_the_table(project, quiet):
    shutil.copytree("sibling", "w4,g=128")
    done = command("evaluate", "w4,g=128", "stranger/../sibling", "reference=model", "seqlen=16,32", "name=null")
    progress, _, table = done.stderr.partition("corpus (seqlen=16)")
    assert set(progress.strip().splitlines()) == {
        "Running the reference model on corpus",
        "Scoring w4,g=128 on corpus",
    }
    rows = [line.split()[0] for line in table.splitlines()[3:6]]
    assert rows == ["model", "w4,g=128", "sibling"] and len(done.stderr.splitlines()) <= 14
    assert len(done.stdout.splitlines()) == 4 and (folder_of(done) / "metrics.json").exists()
    assert "Running" not in (again := command("evaluate", "model=w4,g=128", "reference=model").stderr)
    assert "bos: tokenizer" not in again and "bos: tokenizer" in command("evaluate", "--verbose").stderr


def test_each_note_is_printed_once_and_free_text_is_no_list(quiet):
    Path("corpus/test.jsonl").write_text('{"text": "a b"}\n{}\n')
    said = command("evaluate", "model", "sibling", "tags.note=a,b", "dataset.eval_split=test").stderr
    assert said.count("Rows left out") == 1
    assert [result.tags for result in stages.results()] == [{"note": "a,b"}] * 2


def test_compare_and_results():
    command("evaluate", "model", "sibling", "reference=model", "seqlen=16")
    paired = stages.compare(*reversed(stages.results()))
    text = command("compare", "sibling", "model").stdout
    assert f"{paired.perplexity_ratio:.3f}" in text and "KL divergence" in text and "yes" in text
    assert "No result is named 'other'" in command("compare", "other", "model", succeeds=False).stderr
    command("evaluate", "stranger")
    assert "not scored on the same tokens" in command("compare", "stranger", "model", succeeds=False).stderr
    command("results", "rename", "sibling", "Ours", "--tag", "bits=4")
    command("results", "--where", "tags.bits=4", "remove")
    assert "Ours" not in command("results").stdout and "Ours" in command("results", "--removed").stdout


def test_results_that_look_alike_are_told_apart_and_hinder_no_comparison_on_another_text():
    run_here("evaluate", "model", "sibling", "seqlen=16")
    run_here("evaluate", "model", "dtype=float32,bfloat16", "seqlen=8")
    assert "seqlen=16" in command("compare", "sibling", "model").stdout
    run_here("evaluate", "sibling", "seqlen=8")
    refusal = command("compare", "sibling", "model", succeeds=False).stderr
    assert "Several results are named 'model'" in refusal and "dtype=bfloat16" in refusal and "dtype=float32" in refusal


@pytest.mark.parametrize("module", ["sample", "export", "cache", "init"])
def test_python_m_stages_name_is_the_same_command(module):
    assert shell("python", "-m", f"stages.{module}", "--help").stdout == command(module, "--help").stdout


def test_in_python_a_warning_points_at_the_caller_and_a_result_is_one_line(settings):
    Path("corpus/test.jsonl").write_text('{"text": "a b"}\n{}\n')
    with pytest.warns(stages.messages.DataWarning) as caught:
        result = stages.perplexity("model", dataset=Path("corpus"))
    assert caught[0].filename == __file__ and len(repr(result)) < 100


def test_init_overwrites_nothing(project):
    before = (project / "params.yaml").read_text()
    assert "already has" in command("init", project, succeeds=False).stderr
    assert (project / "params.yaml").read_text() == before
