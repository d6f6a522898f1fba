"""GGUF files, under each engine that is installed."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from stages.messages import DataWarning
from stages.models.engines import llama_library
from stages.models.gguf import files_of_type
from stages.util.gguf_file import Gguf
from tests.corpus.hub import Hub
from tests.models.llama_programs import LLAMA_ENGINES, NEEDS_LIBRARY
from tests.models.plain import evaluate, own_kl, own_nll
from tests.projects import perplexity_in, prose, ran, run_here, words_of, write_tokenizer
from tests.scoring.ggufs import convert, write_llama
from tests.scoring.tiny import FAMILIES, tiny

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("ignore:The tokenizer is rebuilt")]
# llama.cpp keeps its KV cache in half precision, and rounds activations to meet quantized weights.
TOLERANCE = {"transformers": 1e-4, "llama_cpp": 0.05, "llama_server": 0.05}


@pytest.fixture(params=["transformers", *LLAMA_ENGINES])
def engine(request):
    return request.param


def tensor_bytes(path):
    return sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)


def assert_losses(result, expected):
    assert np.abs(result.nll - expected).mean() < TOLERANCE[result.settings["engine"]]


@pytest.mark.parametrize("kind", ["F32", "Q8_0", "Q4_0"])
def test_a_file_scores_as_the_weights_that_it_holds(engine, kind):
    unpacked, original = convert("llama", "a.gguf", kind), AutoModelForCausalLM.from_pretrained("llama")
    result = evaluate("a.gguf", reference="llama", engine=engine)
    assert_losses(result, own_nll(unpacked))
    assert result.kl_divergence == pytest.approx(own_kl(unpacked, original), abs=TOLERANCE[engine] / 10)
    assert (result.size_bytes, result.parameters) == (tensor_bytes("a.gguf"), original.num_parameters())
    assert result.bits_per_weight == 8 * result.size_bytes / result.parameters
    assert result.settings["kv_cache"] == (None if engine == "transformers" else "f16")
    assert perplexity_in(run_here("evaluate", *words_of(result.command))) == result.perplexity
    assert f"engine={engine}" in result.command


@pytest.mark.parametrize("protocol", ["sliding", "lm_eval", "llama_cpp", "glm", "lambada"])
def test_every_protocol_scores_the_same_tokens_as_for_the_original(engine, protocol, monkeypatch):
    monkeypatch.setattr("stages.models.llama.session.STEP", 12)
    convert("llama", "a.gguf")
    settings = {"protocol": protocol, "bos": "window" if protocol == "sliding" else None}
    steps = {"ubatch": 12} if engine == "llama_cpp" else {}
    assert_losses(evaluate("a.gguf", "llama", engine=engine, **steps, **settings), evaluate("llama", **settings).nll)


def test_unpacking_a_file_shows_no_bar_of_transformers(capfd):
    convert("llama", "a.gguf", "Q4_0")
    capfd.readouterr()
    run_here("evaluate", "a.gguf", "tokenizer=llama", "engine=transformers", "dataset.path=corpus", "seqlen=32")
    said = capfd.readouterr().err
    assert "Scoring a.gguf" in said and "de-quantizing" not in said


def test_a_file_as_the_reference_says_what_it_will_take(engine, capsys):
    unpacked = convert("llama", "a.gguf", "Q4_0")
    result = evaluate("llama", reference="a.gguf", engine=engine)
    expected = own_kl(AutoModelForCausalLM.from_pretrained("llama"), unpacked)
    assert result.kl_divergence == pytest.approx(expected, rel=TOLERANCE[engine])
    assert (result.settings["engine"], result.settings["reference_engine"]) == (None, engine)
    assert "hidden states and head will take" in capsys.readouterr().err
    assert evaluate("a.gguf", reference="a.gguf", engine=engine).kl_max < 1e-5


def test_a_reference_that_will_not_fit_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    with pytest.raises(stages.UserError, match=r"will take \d+\.\d kB on disk, but only 1.00 kB is free"):
        evaluate("llama", reference="llama")


def test_split_files_are_one_model(engine):
    convert("llama", "whole.gguf", "Q8_0")
    convert("llama", "a.gguf", "Q8_0", parts_of=8)
    first, second, last = sorted(Path().glob("a-*.gguf"))
    whole, split = (evaluate(name, engine=engine) for name in ("whole.gguf", second))
    assert_array_equal(split.nll, whole.nll)
    assert split.size_bytes == whole.size_bytes == sum(map(tensor_bytes, (first, second, last)))
    last.rename("elsewhere")
    with pytest.raises(stages.UserError, match=f"{last} is not beside it"):
        evaluate(first, engine=engine)
    with pytest.raises(stages.UserError, match="one of 3 parts"):
        evaluate(first.rename("renamed.gguf"), engine=engine)


def test_the_key_is_the_file_s_content_and_its_engine(capsys):
    convert("llama", "a.gguf")
    first = evaluate("a.gguf", engine="transformers")
    shutil.copy("a.gguf", "sha256-0123")  # as Ollama stores it
    write_llama(Path(), seed=2)  # a checkpoint beside the file is no part of it
    capsys.readouterr()
    assert evaluate("sha256-0123", engine="transformers").folder == first.folder
    assert ran(capsys.readouterr().err) == []
    expected = own_nll(convert(write_llama(Path("other"), seed=1), "a.gguf"))
    assert_losses(evaluate("a.gguf", engine="transformers"), expected)
    installed = {"llama_cpp": llama_library(), "llama_server": shutil.which("llama-server"), "transformers": 1}
    assert evaluate("a.gguf").settings["engine"] == next(filter(installed.get, installed))


def test_the_tokenizer_is_the_named_one_then_the_reference_s_then_the_file_s(engine):
    convert("llama", "a.gguf", settings={"add_bos_token": True})
    original = evaluate("llama")
    for settings in ({"tokenizer": "llama"}, {"reference": "llama"}):
        assert evaluate("a.gguf", engine=engine, **settings).settings["tokenizer"] == original.settings["tokenizer"]
    with pytest.warns(DataWarning, match="rebuilt from a.gguf"):
        own = stages.calibration({"path": "corpus"}, "a.gguf", 1, 8, **{"dataset.sampler": "first_rows"})[0]
    theirs = stages.calibration({"path": "corpus"}, "llama", 1, 8, **{"dataset.sampler": "first_rows"})[0]
    assert own.tolist() == [0, *theirs[:7].tolist()]


def test_another_vocabulary_of_the_same_size_is_refused(engine):
    convert("llama", "a.gguf")
    write_tokenizer("stranger", seed=1)
    with pytest.raises(stages.UserError, match="does not match the model .*a.gguf.*stand for other tokens"):
        evaluate("a.gguf", "stranger", engine=engine)


def test_llama_3_s_rope_factors_are_applied(engine):
    factors = [1, 1, 2, 4, 8, 8, 8, 8]
    model = convert("llama", "a.gguf", extra={"rope_freqs.weight": factors})
    model.model.rotary_emb.inv_freq /= torch.tensor(factors)
    assert_losses(evaluate("a.gguf", engine=engine), own_nll(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra": {"blk.0.attn_q.bias": np.ones(64)}}, "unused, such as blk.0.attn_q.bias"),
        ({"settings": {"rope_scaling_type": gguf.RopeScalingType.YARN}}, "rope.scaling.type to yarn"),
    ],
)
def test_what_transformers_would_pass_over_is_refused(options, message):
    convert("llama", "a.gguf", **options)
    with pytest.raises(stages.UserError, match=message):
        evaluate("a.gguf", engine="transformers")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "llama99"}, "llama99"),
        ({"settings": {"causal_attention": False}}, "not a causal language model"),
        ({"settings": {"type": "adapter"}}, "no language model's weights"),
    ],
)
def test_a_file_that_is_no_known_language_model_is_refused(engine, options, message):
    convert("llama", "a.gguf", **options)
    with pytest.raises(stages.UserError, match=message):
        evaluate("a.gguf", engine=engine)


def test_a_file_cut_anywhere_is_refused():
    convert("llama", "a.gguf", "Q4_0")
    content = Path("a.gguf").read_bytes()
    for size in (0, 3, 6, 30, 200, 3000, 7000, len(content) // 2, len(content) - 1):
        Path("a.gguf").write_bytes(content[:size])
        with pytest.raises(stages.UserError, match="truncated" if size > 3 else "not a GGUF file"):
            evaluate("a.gguf")


def test_mistakes_in_naming_a_file_are_explained(monkeypatch):
    Path("files").mkdir()
    convert("llama", "files/a.gguf")
    monkeypatch.setattr("stages.models.llama.build.llama_library", lambda: None)
    for model, settings, message in [
        ("files/b.gguf", {}, "b.gguf does not exist"),
        ("files", {}, "Name one, such as files/a.gguf"),
        ("files/a.gguf", {"engine": "llama_cpp"}, "needs llama.cpp's library"),
        ("files/a.gguf", {"seqlen": 65, "engine": "transformers"}, "context of 64"),
        ("files/a.gguf", {"slow_tokenizer": True, "engine": "transformers"}, "tokenizer="),
    ]:
        with pytest.raises(stages.UserError, match=message):
            evaluate(model, **settings)


def test_the_header_is_read_as_the_gguf_package_reads_it():
    convert("llama", "a.gguf", "Q4_0")
    ours, theirs = Gguf.at(Path("a.gguf")), gguf.GGUFReader("a.gguf")
    assert ours.metadata == {key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."}
    assert [(one.name, one.size) for one in ours.tensors] == [(one.name, one.n_bytes) for one in theirs.tensors]


def test_a_type_on_the_hub_fetches_only_its_files(engine, tmp_path, monkeypatch):
    expected = own_nll(convert("llama", "m-Q8_0.gguf", "Q8_0", parts_of=12))
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in Path().glob("m-*")}
    with Hub() as hub:
        hub.use(monkeypatch, tmp_path / "hub")
        commit = hub.add("team/m-GGUF", {"README.md": b"-", "m-Q4_0.gguf": b"-", "mmproj-Q8_0.gguf": b"-"} | parts)
        result = evaluate("team/m-GGUF:q8_0", engine=engine)
        assert sorted(hub.downloads()) == sorted(Path(name).name for name in parts)
        with pytest.raises(stages.UserError, match="no GGUF file of the type Q2_K.*m-Q4_0.gguf"):
            evaluate("team/m-GGUF:Q2_K")
    assert_losses(result, expected)
    assert f"revision={commit}" in result.command
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "second"))  # with the hub gone
    waits = []
    monkeypatch.setattr("stages.util.hub.time", type("Clock", (), {"sleep": waits.append}))
    assert_allclose(evaluate("team/m-GGUF:Q8_0", engine=engine).nll, result.nll)
    assert waits == []


@pytest.mark.parametrize(
    ("tag", "found"),
    [("F16", "m.f16.gguf"), ("bf16", "m-BF16.gguf"), ("Q4_K", "m-Q4_K.gguf"), ("m-Q2_K.gguf", "m-Q2_K.gguf")],
)
def test_a_type_is_matched_whole(tag, found):
    names = ["m.f16.gguf", "m-BF16.gguf", "m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-IQ4_K.gguf", "m-Q2_K.gguf", "u-Q2_K.gguf"]
    assert files_of_type("team/m", tag, names) == [found]
    with pytest.raises(stages.UserError, match="2 GGUF files of the type Q2_K"):
        files_of_type("team/m", "Q2_K", names)


@pytest.mark.parametrize(
    "draft", ["MTP/m-F16.gguf", *(f"{kind}-m-F16.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark"))]
)
def test_a_draft_is_never_chosen_by_its_type_but_a_whole_name_always_works(draft):
    names = [draft, "m-Q4_0-imatrix.gguf", "big/m-Q8_0-00001-of-00002.gguf", "big/m-Q8_0-00002-of-00002.gguf"]
    assert files_of_type("team/m", "F16", [*names, "m-F16.gguf"]) == ["m-F16.gguf"]
    with pytest.raises(stages.UserError, match="no GGUF file of the type F16.*m-Q4_0-imatrix.gguf"):
        files_of_type("team/m", "F16", names)
    for name in names[:2]:
        assert files_of_type("team/m", name, names) == [name]
    assert files_of_type("team/m", "m-Q8_0-00002-of-00002.gguf", names) == names[2:]


@pytest.mark.parametrize("file_adds_bos", [False, True])
def test_under_llama_cpp_s_protocol_the_file_says_whether_there_is_a_bos(engine, file_adds_bos):
    convert("llama", "a.gguf", settings={"add_bos_token": file_adds_bos})
    AutoTokenizer.from_pretrained("llama", add_bos_token=not file_adds_bos).save_pretrained("llama")
    settings = {"protocol": "llama_cpp", "engine": engine}
    alone, compared = evaluate("a.gguf", **settings), evaluate("a.gguf", reference="llama", **settings)
    assert_allclose(compared.nll, alone.nll, atol=1e-5)
    assert compared.kl_divergence < 1e-3 and compared.settings["bos"] == ("window" if file_adds_bos else "none")
    assert run_here("evaluate", *words_of(compared.command)) == compared.folder
    assert evaluate("a.gguf", reference="llama", bos="tokenizer", **settings).perplexity != alone.perplexity


def test_a_file_whose_bos_is_not_the_tokenizer_s_is_refused_under_llama_cpp_s_protocol():
    convert("llama", "a.gguf", settings={"add_bos_token": True, "bos_token_id": 5})
    with pytest.raises(stages.UserError, match="with the id 5, but the tokenizer's BOS is 0"):
        evaluate("a.gguf", "llama", protocol="llama_cpp")


@NEEDS_LIBRARY
def test_phi_3_s_factors_follow_each_window_and_not_seqlen():
    rope = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    sizes = {"max_position_embeddings": 4096, "original_max_position_embeddings": 256, "rope_scaling": rope}
    model = tiny("phi3", **FAMILIES["llama"], **sizes, vocab_size=320, hidden_size=64)
    model.save_pretrained("phi")
    write_tokenizer("phi")
    factors = {f"rope_factors_{kind}.weight": rope[f"{kind}_factor"] for kind in ("short", "long")}
    settings = {"rope_scaling_orig_ctx_len": 256, "rope_scaling_attn_factors": 1.5**0.5, "sliding_window": 0}
    convert("phi", "a.gguf", architecture="phi3", extra=factors, settings=settings)
    rows = [prose(words, words) for words in (20, 40, 200, 60)]
    result = evaluate("a.gguf", reference="phi", dataset=rows, protocol="documents", seqlen=4096, engine="llama_cpp")
    assert result.tokens_scored > 600 and result.kl_divergence < 1e-4
