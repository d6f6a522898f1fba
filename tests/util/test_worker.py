"""Nothing that the caller's process does reaches a cached result."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama

import stages
from stages.messages import DataWarning, say, warn
from stages.util import worker
from stages.util.worker import Process, run_in
from tests.models.plain import evaluate, own_nll
from tests.projects import edit_json, environment, ran

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.usefixtures("real_worker")]


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained("llama")


def round_keys(patch):
    """As papers on the KV cache do."""
    rotate = modeling_llama.apply_rotary_pos_emb

    def rounded(*inputs, **options):
        queries, keys = rotate(*inputs, **options)
        return queries, keys.round()

    patch.setattr(modeling_llama, "apply_rotary_pos_emb", rounded)


def assert_is_clean(model, capsys):
    """The reference that the cache now holds."""
    capsys.readouterr()
    assert evaluate(model, reference="llama").kl_divergence < 1e-7
    assert "reference" not in ran(capsys.readouterr().err)


def test_a_patch_of_transformers_reaches_only_the_model_in_memory(model, capsys):
    expected = own_nll(model)
    with pytest.MonkeyPatch.context() as patch:
        round_keys(patch)
        result = evaluate(model, reference="llama")
        assert_allclose(result.nll, own_nll(model), atol=1e-4)
        assert result.kl_divergence > 0.01
        assert_allclose(evaluate("llama").nll, expected, atol=1e-4)
    assert_is_clean(model, capsys)


def test_autocast_reaches_only_the_model_in_memory_and_is_in_its_dtype(model, capsys):
    with torch.autocast("cpu", torch.bfloat16):
        result = evaluate(model, reference="llama")
    assert result.kl_divergence > 1e-5
    assert (result.settings["dtype"], result.settings["reference_dtype"]) == ("float32+bfloat16-autocast", "float32")
    assert_is_clean(model, capsys)


def test_a_patched_tokenizer_is_not_cached_under_the_name(monkeypatch):
    expected = stages.calibration({"path": "corpus"}, AutoTokenizer.from_pretrained("llama"), 2, 8)
    load = AutoTokenizer.from_pretrained

    def with_more_tokens(*names, **options):
        (tokenizer := load(*names, **options)).add_tokens(["ab", "cd", " a"])
        return tokenizer

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", with_more_tokens)
    assert torch.equal(stages.calibration({"path": "corpus"}, "llama", 2, 8), expected)


@pytest.mark.parametrize("is_command", [False, True])
def test_a_patch_in_a_checkpoint_s_own_code_reaches_no_later_model(model, capsys, is_command):
    shutil.copytree("llama", "patching")
    Path("patching/own.py").write_text(
        "from transformers.models.llama import modeling_llama as llama\n"
        "llama.apply_rotary_pos_emb = lambda queries, keys, *_, **__: (queries, keys)\n"
        "class Own(llama.LlamaForCausalLM): pass\n"
    )
    edit_json("patching/config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    if is_command:
        words = ["score", "model=patching,llama", "dataset.path=corpus", "seqlen=32", "trust_remote_code=true"]
        subprocess.run([sys.executable, "-m", "stages", *words], env=environment(), check=True)
    patched, clean = (evaluate(name, trust_remote_code=True).nll for name in ("patching", "llama"))
    assert ("score" in ran(capsys.readouterr().err)) != is_command
    assert abs(patched - clean).max() > 0.01
    assert_allclose(clean, own_nll(model), atol=1e-4)


def test_a_study_starts_each_worker_once_and_a_cached_reference_needs_none(model, monkeypatch):
    evaluate(model, reference="llama")
    monkeypatch.setattr(subprocess, "Popen", None)
    assert evaluate(model, reference="llama", seqlen=16).kl_divergence < 1e-7
    monkeypatch.setattr(worker, "_call_worker", None)
    assert evaluate(model, reference="llama").kl_divergence < 1e-7


def test_a_model_that_only_the_caller_can_load_is_scored_and_never_cached(model, capsys):
    class Config(transformers.LlamaConfig):
        model_type = "only_here"

    class OnlyHere(transformers.LlamaForCausalLM):
        config_class = Config

    transformers.AutoConfig.register("only_here", Config, exist_ok=True)
    AutoModelForCausalLM.register(Config, OnlyHere, exist_ok=True)
    model.save_pretrained("own")
    edit_json("own/config.json", model_type="only_here")
    assert_allclose(evaluate("own", "llama").nll, own_nll(model), atol=1e-4)
    with pytest.MonkeyPatch.context() as patch:
        round_keys(patch)
        result = evaluate("own", "llama", reference="llama")
        assert_allclose(evaluate("own", "llama").nll, own_nll(model), atol=1e-4)
    assert result.kl_divergence > 0.01
    assert (stages.build("score", model="own", tokenizer="llama", dataset={"path": "corpus"}) / "data/nll.npy").exists()
    assert stages.results() == []
    assert_is_clean(model, capsys)


def test_messages_warnings_and_errors_reach_the_caller(capsys):
    run_in(Process.WITH_TORCH, say, "a line")
    assert capsys.readouterr().err == "a line\n"
    with pytest.warns(DataWarning, match="a doubt"):
        run_in(Process.WITH_TORCH, warn, "a doubt")
    with pytest.raises(FileNotFoundError):
        run_in(Process.WITH_TORCH, os.stat, "nowhere")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run_in(Process.WITH_TORCH, divmod, 1, 0)
    with pytest.raises(stages.UserError, match="context of 64"):
        evaluate("llama", seqlen=65)


def test_a_worker_follows_the_caller_s_folder_and_variables_but_not_its_precision(monkeypatch):
    first = run_in(Process.WITHOUT_TORCH, os.getpid)
    monkeypatch.chdir("llama")
    monkeypatch.setenv("STUDY", "1")
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    monkeypatch.syspath_prepend("fork_of_transformers")
    calls = [(os.getpid,), (os.getcwd,), (os.getenv, "STUDY"), (os.getenv, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")]
    assert [run_in(Process.WITHOUT_TORCH, *call) for call in calls] == [first, os.getcwd(), "1", None]
    assert "fork_of" not in run_in(Process.WITHOUT_TORCH, eval, "str(__import__('sys').path)")
    monkeypatch.setenv("HF_HUB_CACHE", "elsewhere")  # the hub's client reads this only once
    assert run_in(Process.WITHOUT_TORCH, os.getpid) != first


def test_a_tokenizer_that_is_built_from_its_files_waits_for_no_import_of_transformers():
    def has_transformers():
        return run_in(Process.WITHOUT_TORCH, eval, "'transformers' in __import__('sys').modules")

    worker.stop_workers()
    stages.build("tokenize", model="llama", dataset={"path": "corpus"}, tokenizer_json=True)
    assert not has_transformers()
    stages.build("tokenize", model="llama", dataset={"path": "corpus"})
    assert has_transformers()


def test_a_worker_that_is_killed_gives_a_message_and_the_next_call_a_new_one():
    first = run_in(Process.WITHOUT_TORCH, os.getpid)
    with pytest.raises(stages.UserError, match="status -9.*out of memory"):
        run_in(Process.WITHOUT_TORCH, os.kill, first, signal.SIGKILL)
    assert run_in(Process.WITHOUT_TORCH, os.getpid) != first


BUSY = """
import os, time
from stages.util.worker import Process, run_in

print(run_in(Process.WITHOUT_TORCH, os.getpid), flush=True)
if os.fork() == 0:  # as a data loader's worker, which outlives the call
    print(run_in(Process.WITHOUT_TORCH, os.getpid), flush=True)
    time.sleep(60)
run_in(Process.WITHOUT_TORCH, exec, "open('busy', 'w'); __import__('time').sleep(60)")
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_busy_worker_ends_with_its_caller(ending):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", BUSY], env=environment(), **options) as caller:
        own, forked = (psutil.Process(int(caller.stdout.readline())) for _ in range(2))
        while not Path("busy").exists():
            time.sleep(0.01)
        caller.send_signal(ending)
        for _ in range(1000):
            if ended := not own.is_running() or own.status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.01)
        os.killpg(caller.pid, signal.SIGKILL)
    assert ended and own.pid != forked.pid
