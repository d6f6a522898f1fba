"""Watches which of the user's files each stage opens. The stage's cache key must hold them all."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import stages
from stages.run.runner import Runner
from tests.pipeline.tasks import OWN_TASK, reuse_index_of_tasks
from tests.pipeline.test_sampled_replies import PROMPTS, chat_model, write_rows
from tests.pipeline.test_tasks import ROWS
from tests.projects import write_custom_model
from tests.scoring.ggufs import convert

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]
WATCHERS = []  # an audit hook cannot be removed, so this one does nothing while the list is empty
# Loading reads this file, but only its EOS ids are used, and only in sampling. The key of `replies` has those ids.
KEYED_BY_VALUE = "generation_config.json"
TEXT = {"dataset.path": "corpus", "seqlen": 32}


def note_opening(event, arguments):
    if WATCHERS and event == "open" and isinstance(arguments[0], str | os.PathLike):
        WATCHERS[-1].add(os.path.abspath(arguments[0]))


sys.addaudithook(note_opening)


@pytest.fixture
def unkeyed(work, monkeypatch):
    """For each step that runs, the files in the working directory that it opened and that its key lacks."""
    found = {}

    def run(runner, step, *arguments, original=Runner._run):
        WATCHERS.append(opened := set())
        try:
            return original(runner, step, *arguments)
        finally:
            WATCHERS.pop()
            keyed = {os.path.realpath(path) for one in step.externals.values() for path in one.files}
            own = {Path(path).resolve() for path in opened if Path(path).is_relative_to(work) and os.path.isfile(path)}
            lacking = {path.name for path in own if str(path) not in keyed and path.suffix != ".pyc"}
            found[step.name] = found.get(step.name, set()) | lacking - {KEYED_BY_VALUE}

    monkeypatch.setattr(Runner, "_run", run)
    monkeypatch.setattr("stages.run.steps._overlap_first_steps", lambda *_: None)  # one step at a time
    return found


def text_against_a_reference(_):
    return "report", TEXT | {"reference": shutil.copytree("llama", "original"), "nsamples": 2}


def own_code(_):
    write_custom_model(Path("custom"))
    return "evaluate", TEXT | {"model": "custom", "trust_remote_code": True}


def adapter(_):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    peft.get_peft_model(AutoModelForCausalLM.from_pretrained("llama"), peft.LoraConfig()).save_pretrained("lora")
    return "evaluate", TEXT | {"model": "lora"}


def gguf_file(_):
    convert("llama", "model.gguf", "Q8_0")
    return "sensitivity", TEXT | {"model": "model.gguf", "reference": "llama", "limit": 2}


def replies(_):
    rows = write_rows({"prompt": prompt} for prompt in PROMPTS)
    return "evaluate", {"model": chat_model("chat"), "dataset": rows, "replies": "sampled", "reply_tokens": 4}


def task_with_files_elsewhere(monkeypatch):
    reuse_index_of_tasks(monkeypatch)
    Path("tasks").mkdir()
    write_rows(ROWS, "elsewhere/rows.jsonl")
    Path("elsewhere/prompt.txt").write_text("Answer: ")
    Path("elsewhere/base.yaml").write_text(json.dumps(OWN_TASK | {"training_split": None}))
    Path("tasks/utils.py").write_text(
        "def text(doc):\n    return open('elsewhere/prompt.txt').read() + doc['context']\n"
    )
    lines = ["task: mine", "include: ../elsewhere/base.yaml", "doc_to_text: !function utils.text"]
    Path("tasks/mine.yaml").write_text(
        "\n".join([*lines, "dataset_kwargs: {data_files: {test: elsewhere/rows.jsonl}}"])
    )
    return "evaluate", {"dataset": {"name": "task", "task": "mine", "include_path": "tasks"}}


@pytest.mark.parametrize(
    "prepare", [text_against_a_reference, own_code, adapter, gguf_file, replies, task_with_files_elsewhere]
)
def test_a_stage_opens_no_file_that_its_key_lacks(prepare, unkeyed, monkeypatch):
    stage, settings = prepare(monkeypatch)
    stages.build(stage, **{"model": "llama"} | settings)
    assert len(unkeyed) >= 6 and {name: files for name, files in unkeyed.items() if files} == {}


def test_the_watch_finds_a_file_that_a_key_lacks(unkeyed, monkeypatch):
    monkeypatch.setattr("stages.corpus.task_files._named_in", lambda path: [])
    stage, settings = task_with_files_elsewhere(monkeypatch)
    stages.build(stage, model="llama", **settings)
    assert unkeyed["download@eval"] == {"base.yaml", "prompt.txt", "rows.jsonl"}
