"""engine=llama_cpp: finding and driving a build, its batches, its placement, and a file as a reference or a release."""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from numpy.testing import assert_allclose

import stages
from stages import UserError
from stages.messages import DataWarning
from stages.models.engines import default_engine, llama_library
from stages.models.llama import placement
from stages.models.llama.build import Build
from stages.models.llama.context import Context
from stages.models.llama.process import LibraryProcess
from stages.scoring.head import Head
from stages.util.ragged import Ragged
from tests.models import llama_programs as programs
from tests.models.architectures import write_architecture
from tests.models.llama_programs import LLAMA_ENGINES, NEEDS_LIBRARY, NEEDS_SERVER
from tests.models.plain import evaluate, own_nll
from tests.models.test_engines import WIDE_HEADS, wait_until
from tests.projects import edit_json, prose, run_here, start
from tests.scoring.ggufs import convert, write_llama

pytestmark = [NEEDS_LIBRARY, pytest.mark.newest, pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<e>{% endfor %}{{ 'a:' if add_generation_prompt }}"
SOFTWARE_GPU = next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None)


def libraries_running(parent=None, loaded=""):
    """The library's processes that have mapped the file `loaded`. One that only lists devices may end meanwhile."""
    found = []
    for one in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if one.status() != "zombie" and "library.py" in "".join(one.cmdline()) and loaded in str(one.memory_maps()):
                found.append(one)
    return found


@pytest.fixture
def decoded(monkeypatch):
    """The number of tokens in each step."""
    sizes, decode = [], Context.decode
    monkeypatch.setattr(Context, "decode", lambda *values: sizes.append(len(values[1])) or decode(*values))
    return sizes


def copy_of_the_library(folder):
    Path(folder).mkdir(parents=True)
    for path in [*llama_library().parent.glob("libllama.*"), *llama_library().parent.glob("libggml*")]:
        shutil.copy(path, folder, follow_symlinks=False)
    return Path(folder).absolute()


def known_architecture(name, **settings):
    path = write_architecture(name, "model.gguf", "llama", **settings)
    if Build.find("llama_cpp").start().call("load", os.path.abspath(path), [], 0, [], []) is None:
        pytest.skip(f"this build does not know {name}")
    return path


@pytest.mark.skipif(not programs.ARE_INSTALLED, reason="needs llama.cpp's programs on the PATH")
@pytest.mark.parametrize(("kv_cache", "ubatch"), [("f16", 512), ("q4_0", 512), ("q8_0", 8), ("f16", 1)])
def test_perplexity_is_llama_perplexity_s(kv_cache, ubatch):
    convert(write_llama("wide", max_position_embeddings=512, **WIDE_HEADS), "a.gguf", "Q4_0")
    Path("text.txt").write_text(prose(900))
    flags = ["-c", 512, "-b", 512, "-ub", ubatch, "-ctk", kv_cache, "-ctv", kv_cache]
    flags += [
        "-t",
        torch.get_num_threads(),
    ]  # the threads share out a single token's attention, which changes its rounding
    settings = {"kv_cache": kv_cache, "ubatch": ubatch, "seqlen": 512, "limit": 2, "protocol": "llama_cpp"}
    ours = evaluate("a.gguf", "wide", dataset={"path": "text.txt", "eval_split": "all"}, **settings)
    assert ours.perplexity == pytest.approx(programs.perplexity("a.gguf", "text.txt", 2, *flags)[0], rel=1e-4)


def test_rows_that_differ_in_ubatch_stand_beside_one_reference():
    convert("llama", "a.gguf", "Q4_0")
    run_here("evaluate", "a.gguf", "reference=a.gguf", "ubatch=512,1", "dataset.path=corpus", "seqlen=32", "limit=4")
    assert {result.settings["reference_ubatch"] for result in stages.results()} == {512}
    assert {"a.gguf (ubatch=512)", "a.gguf (ubatch=1)"} <= set(stages.table(stages.results()).index)
    assert sum("ubatch=1" in result.command for result in stages.results()) == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"ubatch": 1, "engine": "transformers"}, "ubatch: it is for a GGUF file under engine=llama_cpp"),
        ({"gpu_layers": 1, "device": "cpu"}, "gpu_layers: it is for a GGUF file that llama.cpp runs on a GPU"),
        ({"cpu_moe": 1}, "would ignore cpu_moe"),
        ({"device": "cuda:7"}, "cannot use device=cuda:7"),
    ],
)
def test_a_key_that_cannot_apply_is_refused(settings, reason):
    convert("llama", "a.gguf")
    with pytest.raises(UserError, match=reason):
        evaluate("a.gguf", **settings)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3moe", "lfm2", "qwen35", "mamba"])
def test_choices_share_their_context_and_score_as_they_do_alone(name, decoded, monkeypatch):
    monkeypatch.setattr("stages.models.llama.session.STEP", 64)
    path = known_architecture(name)
    rows = [{"context": prose(9, n), "choices": ["a", "a b", prose(1, n), "c"], "label": 0} for n in range(20)]
    settings = {"dataset": rows, "protocol": "choices", "seqlen": 64, "ubatch": 32}
    together = evaluate(path, "llama", **settings).nll
    tokens, steps = sum(decoded), len(decoded)
    decoded.clear()
    errors = abs(together - evaluate(path, "llama", batch_size=1, force=True, **settings).nll)
    assert np.percentile(errors, 95) < 0.02 and len(decoded) == 80
    if name in ("llama", "gemma3", "qwen3moe"):  # the others have a recurrent state, which windows cannot share
        assert tokens < 0.4 * sum(decoded) and steps < 30


def test_short_windows_share_a_batch_and_a_long_one_goes_a_step_at_a_time(decoded):
    model = convert(write_llama("long", max_position_embeddings=2048), "a.gguf")
    assert np.abs(evaluate("a.gguf", "llama").nll - own_nll(model)).mean() < 0.01 and 400 < max(decoded) <= 512
    decoded.clear()
    result = evaluate("a.gguf", reference="long", dataset=[prose(1500)], seqlen=2048, limit=1)
    assert decoded == [512, 512, 512, 511] and result.kl_divergence < 1e-4


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("batch_size", [None, 1])  # a build with BLAS rounds the head's input in small batches only
def test_a_reference_is_stored_as_states_that_give_its_own_logits(kind, batch_size):
    convert("llama", "a.gguf", kind)
    settings = {"reference": "a.gguf", "batch_size": batch_size, "limit": 8}
    result = evaluate("a.gguf", **settings)
    data = stages.build("reference", model="a.gguf", dataset={"path": "corpus"}, seqlen=32, **settings) / "data"
    assert np.load(data / "states.npy").shape[1] == 64 and not libraries_running()
    assert np.abs(result.array("reference_nll") - result.nll).mean() < 1e-4


def test_a_reference_whose_head_is_not_the_file_s_is_stored_as_logits(monkeypatch):
    convert("llama", "a.gguf")
    settings = {"model": "llama", "reference": "a.gguf", "dataset": {"path": "corpus"}, "seqlen": 32}
    assert np.load(stages.build("reference", logits="model", **settings) / "data/states.npy").shape[1] == 320
    other_head = Head(320, torch.ones(320, 64), exact=True)
    monkeypatch.setattr("stages.models.llama.session.file_head", lambda file: other_head)
    assert np.load(stages.build("reference", **settings) / "data/states.npy").shape[1] == 320


@pytest.mark.parametrize("engine", LLAMA_ENGINES)
@pytest.mark.parametrize(("name", "cap"), [("llama", 3.0), ("llama", 30.0), ("gemma2", 3.0)])
def test_a_cap_is_applied_only_where_llama_cpp_applies_it(engine, name, cap):
    path = known_architecture(name, final_logit_softcapping=cap)
    own = evaluate(path, "llama", engine="llama_cpp", limit=3, batch_size=1).nll
    result = evaluate(path, "llama", reference=path, engine=engine, limit=3, batch_size=1)
    assert_allclose([result.nll, result.array("reference_nll")], [own, own], atol=0.02)


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2"])
def test_a_file_samples_the_replies_that_transformers_samples(name):
    path = known_architecture(name, final_logit_softcapping=0.0)  # old builds apply no cap to Gemma 3
    edit_json("llama/tokenizer_config.json", chat_template=TEMPLATE)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": prose(2 + n % 4, n)}) + "\n" for n in range(20)))

    def replies(**settings):
        usual = {"dataset.path": "prompts.jsonl", "replies": "sampled", "reply_tokens": 8, "role": "eval"}
        found = Ragged.open(stages.build("replies", model=path, tokenizer="llama", **usual | settings) / "data")
        return [found[index].tolist() for index in range(len(found))]

    ours = replies()
    assert np.mean([a == b for a, b in zip(ours, replies(engine="transformers"), strict=True)]) >= 0.8
    assert replies(seed=1) != ours and max(map(len, ours)) == 8


def test_the_library_is_the_named_one_then_that_of_the_programs_then_llama_cpp_python_s(monkeypatch):
    convert("llama", "a.gguf")
    expected, needed = evaluate("a.gguf").nll, llama_library().parent
    monkeypatch.setenv("LD_LIBRARY_PATH", str(needed))  # for the BLAS that a build links to
    packaged, named = copy_of_the_library("site/llama_cpp/lib"), copy_of_the_library("mine/build/bin")
    Path("site/llama_cpp/__init__.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend("site")
    assert llama_library().parent == needed
    monkeypatch.delenv("LMSTAGES_LLAMA_CPP", raising=False)
    monkeypatch.setenv("PATH", "")
    assert llama_library().parent.samefile(packaged) and (evaluate("a.gguf").nll == expected).all()
    monkeypatch.setenv("LMSTAGES_LLAMA_CPP", "mine")
    first = evaluate("a.gguf").settings["engine_build"]
    with next(named.glob("libggml-cpu*")).open("ab") as file:
        file.write(b"compiled again")
    assert llama_library().parent == named and evaluate("a.gguf").settings["engine_build"] != first
    monkeypatch.setenv("LMSTAGES_LLAMA_CPP", "corpus")
    with pytest.raises(UserError, match="LMSTAGES_LLAMA_CPP is corpus, which holds no libllama"):
        default_engine()


@NEEDS_SERVER
def test_a_build_that_cannot_be_driven_is_refused_or_goes_to_its_server(monkeypatch, capsys):
    convert("llama", "a.gguf")
    Path("odd").mkdir()
    shutil.copy(np._core._multiarray_umath.__file__, "odd/libllama.so")
    monkeypatch.setenv("LMSTAGES_LLAMA_CPP", "odd")
    with pytest.raises(UserError, match="cannot drive the build of llama.cpp at .*odd/libllama.so"):
        evaluate("a.gguf", engine="llama_cpp")
    assert evaluate("a.gguf").settings["engine"] == "llama_server"
    assert capsys.readouterr().err.count("llama-server runs a.gguf in its place") == 1


@pytest.mark.parametrize(("index", "setting"), [(0, "the sizes of its batches"), (1, "kv_cache")])
def test_a_setting_that_the_library_did_not_take_is_noticed(index, setting, monkeypatch):
    convert("llama", "a.gguf")
    call = LibraryProcess.call

    def miss_a_field(process, method, *arguments):
        if method == "new_context":
            arguments[index][index - 2] = (64, 0)[index]
        return call(process, method, *arguments)

    monkeypatch.setattr(LibraryProcess, "call", miss_a_field)
    with pytest.raises(UserError, match=f"it did not take {setting}"):
        evaluate("a.gguf")


def test_a_crash_in_the_library_is_an_error(monkeypatch):
    convert("llama", "a.gguf")
    decode = Context.decode
    with monkeypatch.context() as patch, pytest.raises(UserError, match="llama.cpp crashed: it ended with signal 11"):
        patch.setattr(Context, "decode", lambda *call: libraries_running()[0].send_signal(11) or decode(*call))
        evaluate("a.gguf")
    assert evaluate("a.gguf").perplexity > 1


def test_the_library_ends_with_a_command_that_is_killed():
    convert(write_llama("long", max_position_embeddings=2048), "a.gguf")
    Path("text.txt").write_text(prose(20000))
    words = ["a.gguf", "tokenizer=llama", "dataset.path=text.txt", "dataset.eval_split=all", "ubatch=1"]
    process = start(sys.executable, "-m", "stages", "evaluate", *words)
    wait_until(lambda: libraries_running(process.pid, "a.gguf"))
    (library,) = libraries_running(process.pid)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not library.is_running() or library.status() == "zombie")


@pytest.fixture
def software_gpu(monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(SOFTWARE_GPU))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    if SOFTWARE_GPU is None or "Vulkan0" not in Build.find("llama_cpp").devices():
        pytest.skip("needs a build of llama.cpp with Vulkan, and Mesa's software device")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "3 of 3 layers on Vulkan0"),
        ({"gpu_layers": 2}, "2 of 3 layers on Vulkan0"),
        ({"cpu_moe": 1}, "3 of 3 layers on Vulkan0, with the experts of 1 on the CPU"),
    ],
)
def test_layers_and_experts_go_where_they_are_told(settings, expected, software_gpu):
    path = known_architecture("qwen3moe")
    on_cpu, result = (evaluate(path, "llama", limit=1, **how) for how in ({"device": "cpu"}, settings))
    assert (on_cpu.settings["placement"], result.settings["placement"]) == (None, expected)
    assert np.median(abs(result.nll - on_cpu.nll)) < 0.02 and "gpu_layers" not in result.command


def test_a_file_larger_than_the_card_runs_with_as_many_layers_as_fit(software_gpu, monkeypatch):
    if not Build.find("llama_cpp").program("llama-fit-params"):
        pytest.skip("needs llama-fit-params")
    convert(write_llama("big", num_hidden_layers=8, intermediate_size=8192), "a.gguf")  # 6 MiB a layer
    monkeypatch.setattr(placement, "MARGIN", (2048 - 64) * 2**20)
    monkeypatch.setattr("stages.models.llama.session.STEP", 32)
    result = evaluate("a.gguf", "llama", limit=1, ubatch=256, seqlen=4)
    assert 0 < int(result.settings["placement"].split()[0]) < 9


def test_without_llama_fit_params_fewer_layers_are_tried_until_they_fit(software_gpu, monkeypatch):
    convert(write_llama("deep", num_hidden_layers=7), "a.gguf")
    call, program = LibraryProcess.call, Build.program

    def small_card(process, method, *arguments):
        if method == "load" and arguments[2] > 4:
            os.write(process.log.file.fileno(), b"llama_model_load: error: unable to allocate Vulkan0 buffer\n")
            return None
        return call(process, method, *arguments)

    monkeypatch.setattr(LibraryProcess, "call", small_card)
    monkeypatch.setattr(Build, "program", lambda build, *names: program(build, *set(names) - {"llama-fit-params"}))
    assert evaluate("a.gguf", "llama", limit=1).settings["placement"] == "4 of 8 layers on Vulkan0"
    with pytest.raises(UserError, match="unable to allocate Vulkan0 buffer\nLower gpu_layers"):
        evaluate("a.gguf", "llama", limit=2, gpu_layers=6)


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"chat_template": TEMPLATE}, None),
        ({"chat_template": "{# reworded #}" + TEMPLATE}, None),
        ({}, "The file has no chat template"),
        ({"chat_template": TEMPLATE.replace("<e>", "")}, "template renders a question otherwise"),
        ({"chat_template": "{% broken"}, "template renders a question otherwise"),
        ({"chat_template": TEMPLATE + "{{ tools or '' }}"}, "template renders tools otherwise"),
        ({"chat_template": TEMPLATE, "eos_token_id": 40}, "(id 40), and the original at"),
    ],
)
def test_a_file_s_template_and_end_tokens_are_compared_with_the_original_s(settings, note, recwarn):
    convert("llama", "a.gguf", settings=settings)
    edit_json("llama/tokenizer_config.json", chat_template=TEMPLATE)
    evaluate("a.gguf", reference="llama", limit=2)
    said = [str(one.message) for one in recwarn if one.category is DataWarning and "No score" in str(one.message)]
    assert len(said) == bool(note) and all(note in one for one in said)
    if note == "The file has no chat template":
        report = run_here("report")
        for name in ("table.txt", "table.md", "table.tex", "table.csv", "report.html"):
            assert note in " ".join((report / name).read_text().split()), name


def test_a_glob_gives_one_row_for_a_split_file_and_none_for_a_projector_or_an_imatrix(capsys):
    convert("llama", "a.gguf", parts_of=8)
    for name, kind in (("mmproj-F16.gguf", "mmproj"), ("imatrix.gguf", "imatrix")):
        programs.write_companion(name, kind)
    run_here("evaluate", *map(str, sorted(Path().glob("*.gguf"))), "tokenizer=llama", "dataset.path=corpus")
    assert [result.name for result in stages.results()] == ["a-00001-of-00003.gguf"]
    assert capsys.readouterr().err.count("is passed over") == 2
