"""A seeded walk of random edits to a project. After each, the cache must answer as an empty one does.

`EDITS=1000 pytest tests/run/test_random_edits.py` takes a long walk.
"""

import json
import os
import random
import shutil
import signal
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

import stages
from stages.corpus import groups
from stages.messages import DataWarning, UserError
from stages.reporting.study import Study as Report
from stages.run.arguments import request_from
from stages.util.worker import clean_process
from tests.projects import prose, run_here, write_shards

EDITS = int(os.environ.get("EDITS", 32))
CHOICES = {
    "seqlen": [None, 8, 16],
    "limit": [None, 2],
    "bos": [None, "window", "document"],
    "protocol": ["gptq", "sliding", "lm_eval", "lambada"],
    "seed": [0, 1],
    "eos_between": [False, True],
    "specials_as_text": [None, False],
    "dataset.sampler": ["stream", "documents"],
    "dataset.defer": [False, True],
    "dataset.eval_draws": [None, 3],
    "dataset.eval_windows": [None, 2],
    "dataset.separator": ["\n\n", " "],
}
TOKENIZER_CHOICES = {
    "split_special_tokens": [False, True],
    "bos_token": ["<e>", "a"],
    "pad_token": [None, "b"],
    "chat_template": [f"{{% for m in messages %}}{mark} {{{{ m.content }}}}{{% endfor %}}" for mark in "ab"],
}


def expected(error):
    """Another vocabulary is the only edit that is rightly refused. Any other error fails the test."""
    if not str(error).startswith("The tokenizer does not match the"):
        raise error
    return str(error)


class Study:
    """A project, the settings that its user has now, and the edits that they might make."""

    def __init__(self, root, pristine, rng):
        self.root, self.pristine, self.rng = root, pristine, rng
        self.folders = {"model": "model", "reference": "sibling", "corpus": "corpus"}
        self.settings, self.has_reference, self.reference_dtype = {}, False, None
        self.is_patched = self.in_autocast = False
        shutil.rmtree("corpus")
        Path("corpus").mkdir()
        for split in ("train", "test"):
            self.write_rows(split, seed=0, chat=False)
        write_shards("shards", range(0, 8, 2))
        for key in ("model", "reference"):
            self.set_tokenizer_option(key, "chat_template", TOKENIZER_CHOICES["chat_template"][0])

    def write_rows(self, split, seed, chat):
        texts = [f"{prose(25, 10 * seed + row + len(split))} <e> end" for row in range(4)]
        rows = [{"messages": [{"role": "user", "content": text}]} if chat else {"text": text} for text in texts]
        Path(self.folders["corpus"], f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def set_tokenizer_option(self, key, name, value):
        path = Path(self.folders[key], "tokenizer_config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {name: value}))

    def replace_keeping_time(self, source, target):
        status = target.stat()
        target.write_bytes(source.read_bytes())
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))

    def edit_data(self):
        self.write_rows(self.rng.choice(["train", "test"]), self.rng.randrange(3), chat=self.rng.random() < 0.2)

    def edit_shards(self):
        """Add, change and remove files of a corpus that is cached by file."""
        self.rng.choice(sorted(Path("shards").iterdir())).unlink()
        write_shards("shards", self.rng.sample(range(9), 2), self.rng.randrange(2), self.rng.choice([1, 5]))

    def edit_null_row(self):
        with Path(self.folders["corpus"], f"{self.rng.choice(['train', 'test'])}.jsonl").open("a") as file:
            file.write("{}\n")

    def edit_vocabulary(self):
        source = self.pristine / self.rng.choice(["model", "stranger"]) / "tokenizer.json"
        for key in ("model", "reference")[: self.rng.choice([1, 2, 2, 2])]:
            self.replace_keeping_time(source, Path(self.folders[key], "tokenizer.json"))

    def edit_tokenizer_option(self):
        name = self.rng.choice(list(TOKENIZER_CHOICES))
        self.set_tokenizer_option("model", name, self.rng.choice(TOKENIZER_CHOICES[name]))

    def edit_weights(self):
        source = self.pristine / self.rng.choice(["model", "sibling"]) / "model.safetensors"
        folder = self.folders[self.rng.choice(["model", "reference"])]
        self.replace_keeping_time(source, Path(folder, "model.safetensors"))

    def edit_settings(self):
        for name in self.rng.sample(list(CHOICES), 2):
            self.settings[name] = self.rng.choice(CHOICES[name])

    def edit_reference(self):
        self.has_reference = not self.has_reference

    def edit_dtype(self):
        self.settings["dtype"] = self.rng.choice(["auto", "float32", "bfloat16"])
        self.reference_dtype = self.rng.choice([None, "float32", "bfloat16"])

    def edit_patch(self):
        self.is_patched = not self.is_patched

    def edit_autocast(self):
        self.in_autocast = not self.in_autocast

    def callers_state(self):
        """What the user's own process does meanwhile."""
        stack = ExitStack()
        if self.is_patched:
            stack.enter_context(patch.object(GPT2MLP, "forward", lambda _, states: states))
        if self.in_autocast:
            stack.enter_context(torch.autocast("cpu", torch.bfloat16))
        return stack

    def score_in_memory(self):
        """This is not cached itself, but it runs the reference if that is missing."""
        model, settings = AutoModelForCausalLM.from_pretrained(self.folders["model"]), self.request()
        request = request_from({})
        objects = replace(request.objects, model=model, call="a call")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                replace(request, params=settings | {"dtype": None}, objects=objects).make("evaluate")
            except UserError as error:
                expected(error)

    def request(self):
        settings = self.settings | {"model": self.folders["model"], "dataset.path": self.folders["corpus"]}
        if self.has_reference:
            settings |= {"reference": self.folders["reference"], "reference_dtype": self.reference_dtype}
        return settings | {"nsamples": 2}

    def edit_conf(self):
        lines = ["windows: disjoint", "windows: rolling", "windows: disjoint\nwords: glm"]
        Path("conf/protocol/gptq.yaml").write_text(self.rng.choice(lines))

    def edit_name(self):
        key = self.rng.choice(list(self.folders))
        name = f"{key}-{self.rng.randrange(3)}"
        os.rename(self.folders[key], name)
        self.folders[key] = name

    def edit_stray_file(self):
        folder = self.folders[self.rng.choice(list(self.folders))]
        name = self.rng.choice(
            ["README.md", ".notes"] if folder == self.folders["corpus"] else ["eval.log", "ppl.json"]
        )
        Path(folder, name).write_text(str(self.rng.random()))

    def edit_clean(self):
        run_here("cache", "clean", "--older-than", "0", *self.rng.choice([[], ["--scores"]]))

    def edit_pull(self):
        run_here("cache", "push")
        for name in (".dvc/cache", ".stages"):
            shutil.rmtree(name, ignore_errors=True)
        if self.rng.random() < 0.5:
            run_here("cache", "pull")
        else:
            self.answer(pull=True)

    def edit_kill(self):
        self.rng.choice([self.edit_data, self.edit_weights, self.edit_settings, self.edit_shards])()
        delay = self.rng.uniform(0, 0.4)
        if (child := os.fork()) == 0:
            try:
                with clean_process():  # a new worker would not even have started by the time of the kill
                    self.answer()
            finally:
                os._exit(0)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)

    def answer(self, **more):
        """The sample and the evaluation with their definitions or refusals, the shards' chunks, and the warnings."""
        settings = self.request() | more
        answer = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for stage, name in (("sample", "input_ids.npy"), ("evaluate", "nll.npy")):
                try:
                    folder = replace(request_from({}), params=settings).make(stage)[-1].folder  # as in params.yaml
                except UserError as error:
                    answer[stage] = expected(error)
                else:
                    counts = json.loads((folder / "manifest.json").read_text())["counts"]
                    answer[stage] = {"counts": counts, "values": np.load(folder / name).tolist()}
            of_shards = settings | {"dataset.path": "shards", "role": "train", "dataset.defer": False}
            chunks = replace(request_from({}), params=of_shards).make("chunk")[-1].folder
            assert (chunks / "data/segments.json").exists()
            answer["chunks"] = [np.asarray(stages.load_array(chunks, name)).tolist() for name in ("values", "plan")]
        said = [str(one.message) for one in caught if one.category is DataWarning]
        return answer | {"warnings": [text for text in said if "13-grams" not in text]}  # those are of earlier samples


def reported_under(model):
    rows = [row for row in Report.of(stages.results(superseded=True)).rows if not row.is_outdated]
    return [result.loss for row in rows for result in row.results if result.name == model]


@pytest.mark.parametrize("remote", ["directory"], indirect=True)
def test_after_any_edits_the_cache_answers_as_an_empty_one_does(
    project, pristine, remote, tmp_path, real_worker, monkeypatch
):
    monkeypatch.setattr(groups, "LARGE_BYTES", 0)
    monkeypatch.setattr(groups, "GROUP_BYTES", 1000)
    rng = random.Random(0)
    study, tally = Study(project, pristine, rng), Counter()
    kinds, history = [name for name in dir(Study) if name.startswith("edit_")], []
    while len(history) < EDITS:
        history += rng.sample(kinds, len(kinds))  # every kind comes in each round
    for number, kind in enumerate(history[:EDITS]):
        getattr(study, kind)()
        with study.callers_state():
            if number % 2:
                study.score_in_memory()
            answer = study.answer()

        empty = tmp_path / "empty"
        shutil.rmtree(empty, ignore_errors=True)
        shutil.copytree("conf", empty / "conf")
        shutil.copy("dvc.yaml", empty)
        (empty / ".dvc").mkdir()
        with patch.dict(os.environ, LMSTAGES_HOME=str(empty)), clean_process():  # as a command would run
            assert answer == study.answer(), f"after {history[: number + 1]}"
        assert answer == study.answer()  # by now the edited files have settled, so this leaves a memo

        refused = isinstance(answer["evaluate"], str)
        tally["refused" if refused else "scored"] += 1
        if not refused:
            assert answer["evaluate"]["counts"]["metrics"]["loss"] in reported_under(study.folders["model"])
    print(dict(tally), Counter(history[:EDITS]))
    assert tally["scored"] > EDITS / 2
