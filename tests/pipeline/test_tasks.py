"""Multiple-choice questions: a user's own rows, and lm-evaluation-harness's tasks beside the harness itself."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tokenizers import Tokenizer, processors

import stages
from stages import UserError
from tests.models.plain import evaluate
from tests.models.vllm_server import Server
from tests.pipeline.tasks import OWN_TASK, reuse_index_of_tasks
from tests.projects import command, prose, ran, run_here, shell, words_of
from tests.scoring.ggufs import convert, write_llama

pytestmark = [
    pytest.mark.usefixtures("work"),
    pytest.mark.newest,
    pytest.mark.filterwarnings("ignore::stages.messages.DataWarning"),
]
ROWS = [
    {
        "context": prose(2 + n % 5, n) + " " * (n == 3),
        "choices": [prose(1 + k, 9 * n + k) for k in range(2 + n % 3)],
        "label": n % 2,
    }
    for n in range(24)
]
TASKS = {
    "mine": {},
    "bare": {"doc_to_text": "{{context}}"},
    "no_context": {"doc_to_text": ""},
    "opens_with_bos": {"doc_to_text": "<e>{{context}}"},
    "varied_context": {"doc_to_text": "label", "doc_to_target": "context"},
    "generating": {"output_type": "generate_until"},
    "no_shots": {"num_fewshot": 0},
    "only_f1": {"metric_list": [{"metric": "f1"}]},
    "own_aggregation": {"metric_list": [{"metric": "acc", "aggregation": "median", "higher_is_better": True}]},
    "only_test": {"training_split": None},
    "unspaced": {"doc_to_text": "{{context}}", "target_delimiter": ""},
    "past_the_end": {"doc_to_target": "{{label * 5}}"},
}


def write_rows(rows, path="questions.jsonl"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": path}


def ask(model="llama", rows=ROWS, **settings):
    return stages.perplexity(model, **{"dataset": write_rows(rows), "protocol": "choices"} | settings)


def log_likelihoods(result):
    return pd.read_csv(result.folder / "choices.csv")["log_likelihood"]


@pytest.fixture
def tasks(monkeypatch, tmp_path):
    """A folder of tasks on local rows."""
    reuse_index_of_tasks(monkeypatch)
    files = {split: str(tmp_path / f"{split}.jsonl") for split in ("train", "test")}
    write_rows(ROWS[:12], files["test"]), write_rows(ROWS[12:], files["train"])
    Path("tasks").mkdir()
    for name, changes in TASKS.items():
        config = OWN_TASK | {"task": name, "dataset_kwargs": {"data_files": files}} | changes
        Path(f"tasks/{name}.yaml").write_text(json.dumps(config))
    Path("tasks/both.yaml").write_text(json.dumps({"group": "both", "task": ["mine", "bare"]}))


def task(name, **keys):
    return {"name": "task", "task": name, "include_path": "tasks"} | keys


def harness(name, shots=None, **options):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model, manager = HFLM("llama", device="cpu", **options), TaskManager(include_path="tasks", include_defaults=False)
    run = simple_evaluate(model, tasks=[name], task_manager=manager, num_fewshot=shots, bootstrap_iters=0)
    return run["results"][name], [value for sample in run["samples"][name] for value, _ in sample["filtered_resps"]]


@pytest.mark.parametrize(
    ("name", "shots", "seqlen", "adds_bos"),
    [
        ("mine", None, 64, False),
        ("mine", 1, 64, True),
        ("mine", 2, 24, True),
        ("bare", 0, 64, False),
        ("no_context", 0, 64, False),
        ("no_context", 0, 64, True),
        ("opens_with_bos", 0, 64, True),
        ("varied_context", 1, 64, False),
    ],
)
def test_each_choice_has_the_harness_s_log_likelihood(tasks, name, shots, seqlen, adds_bos):
    if adds_bos:
        backend = Tokenizer.from_file("llama/tokenizer.json")
        backend.post_processor = processors.TemplateProcessing("<e> $A", special_tokens=[("<e>", 0)])
        backend.save("llama/tokenizer.json")
    result = stages.perplexity("llama", dataset=task(name, shots=shots), seqlen=seqlen)
    metrics, expected = harness(name, shots, max_length=seqlen)
    assert_allclose(log_likelihoods(result), expected, atol=1e-3)
    assert result.accuracy == pytest.approx(metrics["acc,none"]) and "perplexity" not in result.metrics
    assert result.accuracy_norm == pytest.approx(metrics["acc,none" if name == "varied_context" else "acc_norm,none"])
    assert seqlen > 24 or "12 questions lost the start of their context" in " ".join(result.notes)


def test_own_rows_are_scored_as_a_task_of_them_is(tasks):
    own, built = ask(rows=ROWS[:12]), stages.perplexity("llama", dataset=task("bare"))
    assert own.scored_digest == built.scored_digest and own.accuracy_norm == built.accuracy_norm
    assert (built.settings["dataset"], built.settings["seqlen"], built.questions) == ("bare", 64, 12)


def test_a_group_has_a_domain_for_each_task_and_is_built_once(tasks, capsys):
    group = stages.perplexity("llama", dataset=task("both"))
    alone = {name: stages.perplexity("llama", dataset=task(name)).accuracy for name in ("bare", "mine")}
    assert {name: metrics["accuracy"] for name, metrics in group.domains.items()} == alone
    capsys.readouterr()
    assert stages.perplexity(write_llama("other", seed=1), dataset=task("both"), limit=5).questions == 5
    assert "download@eval" not in ran(capsys.readouterr().err)
    Path("tasks/bare.yaml").write_text(Path("tasks/bare.yaml").read_text().replace("{{context}}", "So {{context}}"))
    assert stages.perplexity("llama", dataset=task("both")).scored_digest != group.scored_digest


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": task("generating")}, "The task generating needs generation"),
        ({"dataset": task("gsm8k")}, "The task gsm8k needs generation"),
        ({"dataset": task("only_f1")}, "only_f1 has a scoring of its own"),
        ({"dataset": task("no_shots", shots=2)}, "defined with no shots"),
        ({"dataset": task("past_the_end")}, "Question 2 of past_the_end .* out of range"),
        ({"dataset": task("hellaswg")}, "Did you mean hellaswag"),
        ({"dataset": "task"}, "needs dataset.task"),
        ({"dataset": "piqa", "protocol": "gptq"}, "needs protocol=choices"),
        ({"dataset": "wikitext2", "protocol": "choices"}, "has no questions"),
        ({"dataset": task("mine", eval_split="train")}, "the harness chooses a task's split"),
    ],
)
def test_what_is_no_multiple_choice_task_is_refused_by_name(tasks, settings, message):
    with pytest.raises(UserError, match=message):
        stages.perplexity("llama", **settings)


def test_a_local_copy_stands_in_for_a_task_s_data(tasks, monkeypatch):
    rows = [{"goal": row["context"], "sol1": row["choices"][0], "sol2": row["choices"][1], "label": 0} for row in ROWS]
    write_rows(rows, "data/tasks/piqa.validation.head.jsonl")
    monkeypatch.setenv("LMSTAGES_DATA", "data")
    assert "it has 24 questions, not 1,838" in stages.perplexity("llama", dataset="piqa").notes[0]
    with pytest.raises(UserError, match="Add tasks/piqa.train.jsonl"):
        stages.perplexity("llama", dataset={"name": "piqa", "shots": 1})
    write_rows(rows, "data/tasks/piqa.train.jsonl")
    assert stages.perplexity("llama", dataset={"name": "piqa", "shots": 1}).settings["shots"] == 1


@pytest.mark.whole
def test_real_tasks_give_the_expected_accuracies(tasks, corpora, shared):
    for line in (shared / "expected/tasks.jsonl").read_text().splitlines():
        expected = json.loads(line)
        result = stages.perplexity(expected["model"], dataset=expected["task"], limit=expected["limit"], device="cpu")
        assert result.accuracy == pytest.approx(expected["acc"])
        assert result.accuracy_norm == pytest.approx(expected.get("acc_norm", result.accuracy_norm))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": 7}, "label is out of range"),
        ({"label": -1}, "label is out of range"),
        ({"label": "B"}, "label is 'B'"),
        ({"label": True}, "label is True"),
        ({"label": None}, "has no label"),
        ({"context": None}, "has no context"),
        ({"choices": None}, "has no choices"),
        ({"choices": ["a", " "]}, "choice 1 .* is empty"),
        ({"choices": ["a"]}, "at least two"),
        ({"choices": "a or b"}, "not a list"),
        ({"choices": [1, 2]}, "must be text"),
    ],
)
@pytest.mark.parametrize("place", [0, 2])
def test_a_bad_row_is_named(change, message, place):
    bad = {name: value for name, value in (ROWS[place] | change).items() if value is not None}
    with pytest.raises(UserError, match=f"questions.jsonl, line {place + 1}: .*{message}"):
        ask(rows=[*ROWS[:place], bad, *ROWS[place + 1 :]])


@pytest.mark.parametrize("form", ["csv", "parquet", "json"])
def test_rows_read_the_same_in_any_format(form):
    frame = pd.DataFrame(ROWS).rename(columns=str.title).assign(Label=lambda rows: rows["Label"] * 1.0, text="unused")
    getattr(frame, f"to_{form}")(f"questions.{form}")
    assert ask(dataset={"path": f"questions.{form}"}).scored_digest == ask(dataset=ROWS).scored_digest


def test_a_spreadsheet_s_blank_row_is_passed_over():
    Path("questions.csv").write_text('context,choices,label\na,"[""b"", ""c""]",1\n,,\n')
    assert ask(dataset={"path": "questions.csv"}).questions == 1


def test_without_the_protocol_the_error_names_it():
    with pytest.raises(UserError, match="set protocol=choices"):
        ask(protocol=None)


def test_limit_and_budget_take_whole_questions():
    whole = log_likelihoods(ask())
    assert_allclose(log_likelihoods(ask(limit=4)), whole[:11], atol=1e-4)
    table = pd.read_csv(ask(budget=150).folder / "choices.csv").groupby("question").size()
    assert 3 < len(table) < 12 and table.tolist() == [len(ROWS[question]["choices"]) for question in table.index]


def test_a_reference_adds_its_accuracy_flips_and_a_paired_test():
    original, other = ask(), ask(write_llama("other", seed=1), reference="llama")
    tables = (pd.read_csv(result.folder / "choices.csv") for result in (original, other))
    first, second = (
        table.loc[table.groupby("question")["log_likelihood"].idxmax(), "is_right"].to_numpy() for table in tables
    )
    assert (other.reference_accuracy, other.accuracy) == (pytest.approx(first.mean()), pytest.approx(second.mean()))
    assert other.answer_flips == pytest.approx((first != second).mean()) and other.kl_divergence > 0
    found = stages.compare(other, original)
    margin = max(2.0687 * np.std(second - first, ddof=1) / 24**0.5, 3.8415 / (24 + 3.8415))
    assert found.accuracy_difference_high == pytest.approx((second - first).mean() + margin, abs=1e-4)
    assert found.perplexity_ratio is None


def test_the_main_table_has_the_mean_over_tasks_for_any_engine(capsys):
    convert("llama", "a.gguf", "Q8_0")
    datasets = [write_rows(ROWS[:9], "few.jsonl"), write_rows(ROWS[9:], "more.jsonl")]
    with Server("llama") as server:
        models = ["a.gguf", write_llama("other", seed=1), server.url]
        results = [ask(model, dataset=one, reference="llama", seqlen=60) for model in models for one in datasets]
    results += [
        evaluate("other", reference="llama"),
        ask(write_llama("partial", seed=2), dataset=datasets[0], seqlen=60),
    ]
    frame = stages.table(results)
    tasks = frame[["few.jsonl", "more.jsonl"]].mean(axis=1, skipna=False)
    assert_allclose(frame["mean", "accuracy"], tasks)
    assert np.isnan(tasks["partial"])
    assert tasks["served"] == tasks["llama"]
    report = stages.write_report(results, "report").parent
    for name in ("table.txt", "table.tex", "model_card.md", "report.html"):
        assert "The mean is over few.jsonl and more.jsonl." in (report / name).read_text()
    assert_allclose(pd.read_csv(report / "table.csv")["mean accuracy"], tasks)
    capsys.readouterr()
    run_here("compare", "a.gguf", "other")
    assert capsys.readouterr().out.count("\naccuracy ") == 2
    assert (
        json.loads((run_here("evaluate", *words_of(results[0].command)) / "metrics.json").read_text())["questions"] == 9
    )


def test_dvc_repro_scores_questions():

    write_rows(ROWS)
    command("init", ".")
    Path("params.yaml").write_text("model: llama\ndataset.path: questions.jsonl\nprotocol: choices\n")
    shell("dvc", "repro")
    assert json.loads(Path("out/evaluate/metrics.json").read_text())["accuracy"] == ask().accuracy


def test_the_window_and_budget_of_a_text_do_not_bind_a_task_beside_it(tasks, capsys):
    run_here("init", "project")
    Path("project/conf/dataset/mine.yaml").write_text(
        "source: task\ntask: mine\ninclude_path: tasks\nprotocol: choices\n"
    )
    with patch.dict(os.environ, LMSTAGES_HOME="project"):
        run_here("evaluate", "llama", "dataset=pydocs,mine", "seqlen=8", "budget=16")
        text, questions = stages.results()
    assert (text.settings["seqlen"], questions.questions) == (8, 12) and questions.settings["seqlen"] > 8
    assert "12 questions" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("place", ["outside", "behind a link", "by a glob"])
def test_rows_that_are_added_to_a_task_s_file_are_scored(tasks, place):
    pattern = {"outside": "rows/a.jsonl", "behind a link": "tasks/link/a.jsonl", "by a glob": "rows/*.jsonl"}[place]
    write_rows(ROWS[:6], "rows/a.jsonl")
    if place == "behind a link":
        Path("tasks/link").symlink_to("../rows")
    config = OWN_TASK | {"task": "growing", "training_split": None, "dataset_kwargs": {"data_files": {"test": pattern}}}
    Path("tasks/growing.yaml").write_text(json.dumps(config))
    assert stages.perplexity("llama", dataset=task("growing")).questions == 6
    before = Path("rows/a.jsonl").stat()
    write_rows(ROWS[6:9], "rows/b.jsonl") if place == "by a glob" else write_rows(ROWS[:9], "rows/a.jsonl")
    os.utime("rows/a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stages.perplexity("llama", dataset=task("growing")).questions == 9


def test_a_task_with_an_aggregation_of_its_own_is_refused(tasks):
    with pytest.raises(UserError, match="aggregation of its own"):
        stages.perplexity("llama", dataset=task("own_aggregation"))


@pytest.mark.parametrize(
    ("name", "shots", "note"),
    [
        ("only_test", 6, "stand among their own shots"),
        ("unspaced", 0, "a token spans the context and a choice"),
        ("mine", 0, "1 of 12 questions have a blank choice"),
    ],
)
def test_the_harness_s_traps_give_its_numbers_with_a_note(tasks, tmp_path, name, shots, note):
    rows = [row | {"choices": [f"{choice} {prose(2, 1)}" for choice in row["choices"]]} for row in ROWS[:12]]
    rows[1]["choices"][0] *= name != "mine"
    write_rows(rows, tmp_path / "test.jsonl")
    result = stages.perplexity("llama", dataset=task(name, shots=shots))
    metrics, expected = harness(name, shots, max_length=64)
    assert_allclose(log_likelihoods(result), expected, atol=1e-3)
    assert (result.accuracy, result.accuracy_norm) == pytest.approx((metrics["acc,none"], metrics["acc_norm,none"]))
    assert note in " ".join(result.notes)


def test_a_local_copy_is_read_as_the_harness_reads_that_file(tasks, tmp_path, monkeypatch):
    rows = [row | ({"hint": "so"} if number else {}) for number, row in enumerate(ROWS[:12])]  # the first lacks a field
    for path in (tmp_path / "test.jsonl", tmp_path / "train.jsonl"):
        write_rows(rows, path)
    write_rows(rows, "data/tasks/hinted.test.jsonl")
    config = json.loads(Path("tasks/mine.yaml").read_text()) | {"task": "hinted", "doc_to_text": "{{hint}} {{context}}"}
    Path("tasks/hinted.yaml").write_text(json.dumps(config))
    expected = stages.perplexity("llama", dataset=task("hinted")).scored_digest
    monkeypatch.setenv("LMSTAGES_DATA", "data")
    assert stages.perplexity("llama", dataset=task("hinted")).scored_digest == expected


def test_choices_that_datasets_saved_as_csv_are_read():
    from datasets import Dataset

    rows = [row | {"choices": [f'it\'s "{choice}" ' + prose(9, 2) for choice in row["choices"]]} for row in ROWS]
    Dataset.from_list(rows).to_csv("questions.csv")
    assert ask(dataset={"path": "questions.csv"}).scored_digest == ask(rows=rows).scored_digest


def test_ten_questions_with_no_flip_give_the_interval_that_ten_allow():
    result = ask(rows=ROWS[:10])
    found = stages.compare(result, result)
    assert (found.accuracy_difference_low, found.accuracy_difference_high) == pytest.approx((-0.2775, 0.2775), abs=1e-4)


def test_there_is_no_mean_over_tasks_that_have_unequal_numbers_of_runs():
    for seed in range(3):
        ask(write_llama(f"s{seed}", seed), name="ours", tags={"seed": seed})
    other = write_rows(ROWS[:8], "other.jsonl")
    ask("s0", name="ours", tags={"seed": 0}, dataset=other)
    assert "mean" not in stages.table(stages.results(), over="seed").columns.get_level_values(0)
    for seed in (1, 2):
        ask(f"s{seed}", name="ours", tags={"seed": seed}, dataset=other)
    assert "mean" in stages.table(stages.results(), over="seed").columns.get_level_values(0)
