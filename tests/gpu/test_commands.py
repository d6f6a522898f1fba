"""Whole commands and calls on a GPU, offline and with default settings, give what they give on the CPU."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

from stages.cli.init import init
from stages.models.llama.context import Context
from stages.util.gguf_file import Gguf
from tests.gpu.devices import SIMULATED_ONLY, recorded_devices
from tests.models.llama_programs import LLAMA_ENGINES, NEEDS_LIBRARY
from tests.models.plain import evaluate
from tests.projects import command, edit_json, prose, run_here, shell, write_tokenizer
from tests.scoring.ggufs import convert, write_llama
from tests.tensors.damage import damaged

TEXT = ["dataset.path=corpus", "seqlen=32"]
METRICS = ("loss", "kl_divergence", "tokens_scored")


@pytest.fixture
def rounded():
    damaged(AutoModelForCausalLM.from_pretrained("llama"), "rounding").save_pretrained("rounded")
    write_tokenizer("rounded")


def results_of(*words, **variables):
    done = command("evaluate", "--json", *words, **variables)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")], done.stderr


def assert_as_on_the_cpu(results, words, tmp_path, device="cuda"):
    expected, _ = results_of(*words, "device=cpu", LMSTAGES_HOME=tmp_path / "on the CPU")
    assert (recorded_devices(), recorded_devices(tmp_path / "on the CPU")) == ({device}, {"cpu"})
    for found, wanted in zip(results, expected, strict=True):
        assert [found.get(name) for name in METRICS] == pytest.approx([wanted.get(name) for name in METRICS], abs=2e-4)
    assert results


def test_dvc_repro(rounded, tmp_path, monkeypatch):
    monkeypatch.setenv("LMSTAGES_HOME", str(Path.cwd()))
    init(Path.cwd())
    Path("params.yaml").write_text("dataset.path: corpus\nseqlen: 32\nnsamples: 4\nmodel: rounded\nreference: llama\n")
    shell("dvc", "repro")
    results, said = results_of()
    assert "Scoring" not in said
    assert json.loads(Path("out/evaluate/metrics.json").read_text())["loss"] == results[0]["loss"]
    assert_as_on_the_cpu(results, ["rounded", "reference=llama", *TEXT], tmp_path)


def write_questions():
    rows = [{"context": prose(6, seed), "choices": [prose(2, seed + 50), "a b c"], "label": 0} for seed in range(9)]
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_prompts():
    edit_json("llama/tokenizer_config.json", chat_template="{{ messages[0].content }}:")
    edit_json("rounded/tokenizer_config.json", chat_template="{{ messages[0].content }}:")
    Path("prompts.jsonl").write_text("".join(json.dumps({"text": prose(2 + seed, seed)}) + "\n" for seed in range(4)))


WORK = {
    "a sweep": ["llama", "rounded", "reference=llama", "dataset.path=corpus", "seqlen=16,32"],
    "a task": ["rounded", "reference=llama", "dataset.path=questions.jsonl", "protocol=choices"],
    "replies": ["rounded", "reference=llama", "dataset.path=prompts.jsonl", "replies=sampled", "reply_tokens=8"],
    "layer by layer": ["rounded", "reference=llama", *TEXT, "max_memory=300kB"],
}


@pytest.mark.parametrize("device", ["cuda", pytest.param("mps", marks=SIMULATED_ONLY)])
@pytest.mark.parametrize("work_name", WORK)
def test_evaluate(work_name, device, rounded, tmp_path):
    write_questions()
    write_prompts()
    results, said = results_of(*WORK[work_name], *["device=mps"] * (device == "mps"))
    assert ("runs layer by layer" in said) == (work_name == "layer by layer")
    assert_as_on_the_cpu(results, WORK[work_name], tmp_path, device)


@SIMULATED_ONLY
@pytest.mark.parametrize(("memory", "how"), [("2200000,2200000", "cuda:0, cuda:1"), ("3200000,0", None)])
@pytest.mark.parametrize("work_name", ["a sweep", "a task", "replies"])
def test_evaluate_on_cards_that_are_nearly_full(work_name, memory, how, tmp_path):
    for seed, name in enumerate(("llama", "rounded")):  # 2.56 MB each
        write_llama(name, seed, num_hidden_layers=20, initializer_range=0.05)
    write_questions()
    write_prompts()
    results, said = results_of(*WORK[work_name], SIMULATED_GPU_MEMORY=memory)
    assert how in said if how else "too large" not in said
    assert_as_on_the_cpu(results, WORK[work_name], tmp_path)


@SIMULATED_ONLY
def test_the_worker_process_runs_on_the_caller_s_current_device(real_worker, free_memory, capsys):
    expected = evaluate(AutoModelForCausalLM.from_pretrained("llama")).nll.copy()
    free_memory(0, 10**8)
    with torch.cuda.device(1):
        result = evaluate("llama")
    assert recorded_devices() == {"cuda"} and "too large" not in capsys.readouterr().err
    assert torch.cuda.max_memory_allocated(1) == torch.cuda.memory_allocated(1)  # nothing ran in this process
    assert_allclose(result.nll, expected, atol=2e-4)


@pytest.mark.parametrize("device", [None, "auto", pytest.param("mps", marks=SIMULATED_ONLY)])
def test_sensitivity(device, rounded, monkeypatch):
    if device == "mps":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def table(*words):
        folder = run_here("sensitivity", "rounded", "reference=llama", *TEXT, "limit=2", "--force", *words)
        return pd.read_csv(folder / "tensors.csv").set_index("tensor").sort_index()[["kl", "kl_measured"]]

    assert_allclose(table(*[f"device={device}"] * bool(device)), table("device=cpu"), rtol=1e-2)


@pytest.mark.parametrize(
    "words", [[], ["dtype=bfloat16"], pytest.param(["max_memory=300kB"], marks=pytest.mark.newest)], ids=str
)
def test_imatrix(words):
    def columns(*words):
        folder = run_here("imatrix", "llama", *TEXT, "nsamples=8", "--force", *words)
        file = Gguf.at(folder / "imatrix.gguf")
        return np.concatenate([file.values(one.name).ravel() for one in file.tensors])

    errors = abs(columns(*words) / columns("device=cpu") - 1)
    assert errors.mean() < (0.05 if "dtype=bfloat16" in words else 1e-3)


@NEEDS_LIBRARY
@pytest.mark.parametrize("files", [["F32.gguf"], ["F32.gguf", "Q8_0.gguf"]])
def test_torch_has_let_go_of_the_reference_when_llama_cpp_starts(files, monkeypatch):
    for name in files:
        convert("llama", name, name.removesuffix(".gguf"))
    held, start, before = [], Context.__init__, torch.cuda.memory_allocated()
    monkeypatch.setattr(
        Context, "__init__", lambda *values: held.append(torch.cuda.memory_allocated()) or start(*values)
    )
    run_here("evaluate", *files, "reference=llama", *TEXT, "limit=2")
    assert len(held) == len(files) + 1 and max(held) <= before < torch.cuda.max_memory_allocated()


@SIMULATED_ONLY
@pytest.mark.parametrize("engine", LLAMA_ENGINES)
@pytest.mark.parametrize(("free", "uses_the_card"), [(10**8, True), (10**5, False)])
def test_losses_go_to_the_card_only_if_llama_cpp_has_left_room(engine, free, uses_the_card, free_memory, monkeypatch):
    convert("llama", "a.gguf")
    settings = {"reference": "llama", "engine": engine, "limit": 2}
    expected = evaluate("a.gguf", **settings)
    monkeypatch.setattr("stages.models.llama.placement.uses_gpu", lambda options: True)
    free_memory(free)
    before = torch.cuda.memory_allocated()
    shutil.copy("a.gguf", "b.gguf")
    with Path("b.gguf").open("ab") as file:
        file.write(b"other content")
    assert_allclose(evaluate("b.gguf", **settings).array("kl"), expected.array("kl"), atol=1e-5)
    assert (torch.cuda.max_memory_allocated() > before) == uses_the_card


@SIMULATED_ONLY
@pytest.mark.parametrize(
    ("capability", "dtype", "is_said"), [("7.5", "auto", True), ("7.0", "float16", False), ("8.0", "auto", False)]
)
def test_bfloat16_on_an_old_card_names_float16(capability, dtype, is_said, monkeypatch, capsys):
    AutoModelForCausalLM.from_pretrained("llama").bfloat16().save_pretrained("llama")
    monkeypatch.setenv("SIMULATED_GPU_CAPABILITY", capability)
    evaluate("llama", dtype=dtype, limit=1)
    assert capsys.readouterr().err.count("dtype=float16") == is_said


@SIMULATED_ONLY
@pytest.mark.parametrize("device", [None, "cpu", "mps"])
def test_mps_is_suggested_on_a_mac(device, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    evaluate("llama", device=device, limit=1)
    assert capsys.readouterr().err.count("device=mps") == (device is None)
