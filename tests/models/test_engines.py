"""llama.cpp's cache types, the life of our llama-server, and every engine in one table."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import stages
from stages import UserError
from stages.util.gguf_file import Gguf
from tests.models.llama_programs import LLAMA_ENGINES, NEEDS_SERVER
from tests.models.plain import evaluate, own_nll
from tests.models.vllm_server import Server
from tests.projects import edit_json, run_here, start
from tests.scoring.ggufs import convert, write_llama

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("ignore:The tokenizer is rebuilt", "ignore:About the")]
WIDE_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}  # a quantized cache has blocks of 32 values


def servers_of(path):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (str(Path(path).absolute()) in process.cmdline())
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def fake_server(tmp_path, monkeypatch):
    """Puts a llama-server on the PATH that runs these lines in place of serving."""

    def install(lines):
        path = tmp_path / "bin/llama-server"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!{sys.executable}\nimport os, sys, time\nif len(sys.argv) > 2:\n    {lines}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
        convert("llama", "a.gguf")

    return install


@pytest.mark.parametrize("engine", LLAMA_ENGINES)
def test_cache_types_stand_side_by_side_against_one_reference(engine):
    convert(write_llama("wide", **WIDE_HEADS), "a.gguf")
    types = ["f16", "q8_0", "Q8_0/q4_0", "q4_0/q4_0"]
    results = [evaluate("a.gguf", "wide", reference="a.gguf", engine=engine, kv_cache=kind) for kind in types]
    divergences = [result.kl_divergence for result in results]
    assert divergences[0] < 1e-7 and np.all(np.diff(divergences) > 0)
    assert {result.settings["reference_kv_cache"] for result in results} == {"f16"}
    marks = [name.partition("kv_cache=")[2] for name in stages.table(results).index]
    assert marks == ["f16)", "q8_0)", "q8_0/q4_0)", "q4_0)"]
    assert list(stages.table(results[-1:]).index) == ["a.gguf", "a.gguf (kv_cache=q4_0)"]


@pytest.mark.parametrize("engine", LLAMA_ENGINES)
def test_a_cache_type_that_the_model_cannot_take_is_refused_before_the_reference_runs(engine, monkeypatch):
    convert("llama", "a.gguf")
    monkeypatch.setattr("stages.scoring.scorer.write_reference", None)
    with pytest.raises(UserError, match="does not divide"):
        evaluate("a.gguf", reference="llama", engine=engine, kv_cache="q8_0")


def test_a_cache_type_is_obeyed_or_refused():
    convert("llama", "a.gguf")
    with pytest.raises(UserError, match="choose from f32"):
        evaluate("a.gguf", kv_cache="q8")
    for model, settings in (("llama", {}), ("a.gguf", {"engine": "transformers"})):
        with pytest.raises(UserError, match="would ignore kv_cache"):
            evaluate(model, kv_cache="q8_0", **settings)
    with pytest.raises(SystemExit, match="2 of 2 runs failed"):
        run_here("evaluate", "llama", write_llama("other"), "kv_cache=q8_0", "dataset.path=corpus")


@NEEDS_SERVER
def test_a_gguf_reference_stores_states_and_a_head_and_no_server_is_left():
    convert("llama", "a.gguf", "Q8_0")
    settings = {"reference": "a.gguf", "engine": "llama_server", "dataset": {"path": "corpus"}, "seqlen": 32}
    data = stages.build("reference", model="llama", **settings) / "data"
    assert np.load(data / "states.npy").shape[1] == np.load(data / "weight.npy").shape[1] == 64
    assert not servers_of("a.gguf")


@NEEDS_SERVER
@pytest.mark.parametrize("scale", [None, 4.0])
def test_a_head_with_a_bias_or_a_scale_gives_the_server_s_probabilities(scale):
    model = convert(
        "llama", "a.gguf", architecture="granite" if scale else "llama", settings={"logit_scale": scale or 3.0}
    )
    result = evaluate("a.gguf", "llama", engine="llama_server")
    model.lm_head.register_forward_hook(lambda *call: call[2] / (scale or 1))
    assert np.abs(result.nll - own_nll(model)).mean() < 0.02


@NEEDS_SERVER
def test_a_head_that_differs_from_the_server_s_is_refused(monkeypatch):
    convert("llama", "a.gguf", "Q8_0")
    values = Gguf.values
    monkeypatch.setattr(Gguf, "values", lambda file, name: values(file, name) * 1.03 if "embd" in name else None)
    with pytest.raises(UserError, match="does not give the probabilities"):
        evaluate("a.gguf", engine="llama_server")
    assert not servers_of("a.gguf")


def test_the_server_s_own_error_is_shown_and_its_variables_do_not_reach_it(fake_server, monkeypatch):
    fake_server("sys.exit(f'error: unknown architecture; lora is {os.environ.get(\"LLAMA_ARG_LORA\")}')")
    monkeypatch.setenv("LLAMA_ARG_LORA", "mine.gguf")
    with pytest.raises(UserError, match="status 1. Its log says:\nerror: unknown architecture; lora is None"):
        evaluate("a.gguf", engine="llama_server")


def test_no_config_file_of_llama_cpp_reaches_the_server(fake_server, monkeypatch, tmp_path):
    fake_server('sys.exit(f\'error: {os.path.exists(os.environ["XDG_CONFIG_HOME"] + "/llama.cpp")}\')')
    (config := tmp_path / "config/llama.cpp/config.ini").parent.mkdir(parents=True)
    config.write_text("[*]\nlora = mine.gguf\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    with pytest.raises(UserError, match="error: False"):
        evaluate("a.gguf", engine="llama_server")
    monkeypatch.setattr("stages.models.llama.program.SYSTEM_CONFIG", config)
    with pytest.raises(UserError, match="may read .*config.ini, whose settings would change scores"):
        evaluate("a.gguf", engine="llama_server")


def test_a_server_that_exits_before_it_logs_its_error_is_started_again(fake_server):
    fake_server("sys.exit('error: unknown architecture' if os.path.exists('ran') else os.mkdir('ran') or 'loading')")
    with pytest.raises(UserError, match="Its log says:\nerror: unknown architecture"):
        evaluate("a.gguf", engine="llama_server")
    fake_server("sys.exit('loading')")
    with pytest.raises(UserError, match="status 1. Its log says:\nloading"):
        evaluate("a.gguf", engine="llama_server")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_server_ends_with_the_command(fake_server, ending):
    fake_server("time.sleep(300)")
    words = ["evaluate", "a.gguf", "tokenizer=llama", "engine=llama_server", "dataset.path=corpus", "seqlen=32"]
    process = start(sys.executable, "-m", "stages", *words)
    wait_until(lambda: len(servers_of("a.gguf")) == 2)  # with the process that keeps it
    assert "127.0.0.1" in servers_of("a.gguf")[-1].cmdline()
    process.send_signal(ending)
    process.communicate()
    wait_until(lambda: not servers_of("a.gguf"))


def test_without_the_program_the_engine_is_refused(monkeypatch):
    convert("llama", "a.gguf")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="needs llama-server on the PATH"):
        evaluate("a.gguf", engine="llama_server")


def test_a_checkpoint_that_would_be_refused_is_refused_before_a_sweep_s_reference_runs(monkeypatch, capsys):
    edit_json(f"{write_llama('broken')}/config.json", num_hidden_layers=3)
    monkeypatch.setattr("stages.scoring.scorer.write_reference", None)
    with pytest.raises(SystemExit, match="2 of 2 runs failed"):
        run_here("evaluate", "broken", "reference=llama", "dataset.path=corpus", "seqlen=16,32")
    assert capsys.readouterr().err.count("lacks 9 of the weights") == 2


@NEEDS_SERVER
def test_one_command_puts_every_engine_in_one_table(capsys):
    mlx_lm = pytest.importorskip("mlx_lm")
    write_llama("deep", num_hidden_layers=8, **WIDE_HEADS)
    convert(write_llama("wide", **WIDE_HEADS), "a.gguf", "Q8_0")
    mlx_lm.convert("wide", "mlx", quantize=True, q_group_size=32)
    settings = ["reference=wide", "engine=llama_server", "kv_cache=f16,q4_0", "max_memory=600kB"]
    with Server("wide") as server:
        run_here("evaluate", "deep", "a.gguf", "mlx", server.url, *settings, "dataset.path=corpus", "seqlen=32")
    assert capsys.readouterr().err.count("runs layer by layer") == 1
    rows = ["wide", "deep", "a.gguf (kv_cache=f16)", "a.gguf (kv_cache=q4_0)", "mlx", "served"]
    assert list(stages.table(stages.results()).index) == rows
