"""From samples to an imatrix and an allocated GGUF file, with llama.cpp's own programs."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

import stages
from stages import UserError
from stages.allocation.formats.gguf import GgufFormat
from stages.allocation.parts import gguf_names_of
from stages.util.gguf_file import Gguf
from tests.models import llama_programs as programs
from tests.projects import prose, ran, run_here, write_corpus, write_tokenizer
from tests.scoring.ggufs import convert, write_llama
from tests.tensors.families import family

NEEDS_QUANTIZER = pytest.mark.skipif(
    not programs.HAS_DRY_RUN, reason="needs a llama-quantize with --dry-run on the PATH"
)
WORDS = ["dataset.path=corpus", "nsamples=8", "seqlen=32"]
SETTINGS = {"dataset": {"path": "corpus"}, "nsamples": 8, "seqlen": 32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose widths suit every type, and of whose layers one matters far more. The tests share its home."""
    root = tmp_path_factory.mktemp("allocation")
    write_llama(root / "original", hidden_size=256, intermediate_size=256, initializer_range=0.03)
    model = AutoModelForCausalLM.from_pretrained(root / "original")
    for layer in (model.model.layers[0].mlp.down_proj, model.model.layers[0].self_attn.o_proj):
        layer.weight.data /= 8
    model.save_pretrained(root / "original")
    convert(root / "original", root / "F32.gguf")
    write_corpus(root / "corpus")
    return root


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("LMSTAGES_HOME", str(folder / "home"))
    monkeypatch.setattr("stages.allocation.prices.SAMPLED_WEIGHTS", 2**12)
    # The quantizer takes several seconds to build its tables for each of the others.
    slow = ("IQ1_S", "IQ1_M", "IQ2_XS", "IQ2_S")
    monkeypatch.setattr(GgufFormat, "TYPES", tuple(kind for kind in GgufFormat.TYPES if kind not in slow))


def allocate(target_size, model="F32.gguf", **settings):
    return stages.allocate(model, target_size=target_size, **{"reference": "original"} | SETTINGS | settings)


def means(path):
    file = Gguf.at(Path(path))
    names = [one.name.removesuffix(".in_sum2") for one in file.tensors if one.name.endswith(".in_sum2")]
    counts = {name: file.values(f"{name}.counts").reshape(-1, 1) for name in names}
    return {name: file.values(f"{name}.in_sum2").reshape(len(counts[name]), -1) / counts[name] for name in names}


@pytest.mark.skipif(not programs.ARE_INSTALLED, reason="needs llama.cpp's programs on the PATH")
def test_without_weighting_the_imatrix_is_llama_imatrix_s(tmp_path):
    (text := tmp_path / "text.txt").write_text(prose(200))
    flags = ["-c", 64, "-b", 64, "--process-output", "--no-ppl", "-t", 1]
    programs.run("llama-imatrix", "-m", "F32.gguf", "-f", text, "-o", tmp_path / "theirs.gguf", *flags)
    chunks = Gguf.at(tmp_path / "theirs.gguf").metadata["imatrix.chunk_count"]
    words = [f"dataset.path={text}", "dataset.sampler=chunks", f"nsamples={chunks}", "seqlen=64", "original"]
    plain, weighted = (means(run_here("imatrix", *words, f"weighting={on}") / "imatrix.gguf") for on in (False, True))
    theirs = means(tmp_path / "theirs.gguf")
    assert len(theirs) >= 14 and {"token_embd.weight", "output.weight"} <= weighted.keys()
    for name, expected in theirs.items():
        assert_allclose(plain[name], expected, rtol=5e-3)
        assert_allclose(weighted[name].mean(), expected.mean(), rtol=5e-3)
        assert not np.allclose(weighted[name], expected, rtol=5e-3)


@pytest.mark.parametrize("weighting", [True, False])
def test_experts_that_no_token_reached_are_named_and_get_no_row_of_zeros(weighting, tmp_path):
    family("mixtral", num_local_experts=16).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    with pytest.warns(stages.messages.DataWarning, match=r"reached 32 of the 32 experts, and none reached (\d+) of"):
        out = stages.build("imatrix", model=tmp_path, weighting=weighting, **SETTINGS | {"nsamples": 1, "seqlen": 4})
    found, experts = means(out / "imatrix.gguf"), pd.read_csv(out / "experts.csv")
    assert experts.groupby("layer")["tokens"].sum().tolist() == [4 * 2] * 2
    assert {found[f"blk.1.ffn_{part}_exps.weight"].shape for part in ("gate", "up", "down")} == {(16, 32)}
    assert all((values > 0).all() for values in found.values())


@pytest.mark.parametrize(
    ("path", "has_experts", "names"),
    [
        ("model.language_model.layers.12.self_attn.q_proj.weight", False, ["blk.12.attn_q"]),
        ("transformer.h.3.mlp.c_fc.weight", False, ["blk.3.ffn_up"]),
        ("model.layers.0.mlp.gate_up_proj.weight", False, ["blk.0.ffn_up"]),
        ("model.layers.1.shared_mlp.input_linear.weight", False, ["blk.1.ffn_gate", "blk.1.ffn_up"]),
        ("model.layers.1.shared_mlp.output_linear.weight", True, ["blk.1.ffn_down_shexp"]),
        ("model.layers.2.block_sparse_moe.experts.*.w3.weight", True, ["blk.2.ffn_up_exps"]),
        ("model.layers.2.mlp.shared_experts.up_proj.weight", True, ["blk.2.ffn_up_shexp"]),
        ("model.layers.2.feed_forward.down_proj.weight", True, ["blk.2.ffn_down"]),
        ("language_model.lm_head.weight", False, ["output"]),
        ("my.own.matrix", False, []),
    ],
)
def test_matrices_have_the_converter_s_names(path, has_experts, names):
    assert gguf_names_of(path, has_experts) == [f"{name}.weight" for name in names]


@NEEDS_QUANTIZER
@pytest.mark.parametrize("stock", ["Q4_K_M", "Q3_K_S"])
def test_an_allocated_file_is_no_larger_than_stock_and_better_as_estimated(stock, tmp_path):
    frame = allocate(stock, quantize=(ours := tmp_path / "ours.gguf"))
    imatrix, theirs = frame.attrs["folder"] / "imatrix.gguf", tmp_path / "stock.gguf"
    programs.run("llama-quantize", "--imatrix", imatrix, "F32.gguf", theirs, stock)
    assert 0.995 * theirs.stat().st_size <= ours.stat().st_size == frame.attrs["bytes"] <= theirs.stat().st_size
    assert str(Path.cwd()).encode() not in ours.read_bytes()
    for path, column in ((ours, "type"), (theirs, "stock_type")):
        types = {one.name: one.type_name for one in Gguf.at(path).tensors if len(one.shape) > 1}
        assert types == dict(zip(frame["tensor"], frame[column], strict=True))
    settings = {"dataset": {"path": "corpus"}, "seqlen": 32, "limit": 32, "reference": "original"}
    kl = [stages.perplexity(path, **settings).kl_divergence for path in (ours, theirs)]
    assert kl[0] < 0.8 * kl[1]
    assert_allclose([frame.attrs["kl"], frame.attrs["stock"]["kl"]], kl, rtol=0.5)


@NEEDS_QUANTIZER
def test_another_size_runs_no_model_and_the_printed_command_writes_the_file(tmp_path, capsys):
    allocate("Q4_K_M")
    capsys.readouterr()
    run_here("allocate", "F32.gguf", "reference=original", *WORDS, "target_size=3.5bpw", f"--out={tmp_path}/out")
    said = capsys.readouterr().err
    assert ran(said) == ["allocate"] and re.search(r"allocated .* 3\.(49|50) ", said)
    assert (tmp_path / "out/kl_by_size.png").read_bytes().startswith(b"\x89PNG")
    subprocess.run(re.search(r"\(cd .*\)", said)[0], shell=True, check=True, capture_output=True)
    file = Gguf.at(Path(shutil.move("allocated.gguf", tmp_path)))
    assert 0.995 * 3.5 <= 8 * file.weight_bytes / file.parameters <= 3.5


@NEEDS_QUANTIZER
def test_several_sizes_make_several_files_and_nothing_is_overwritten(tmp_path, capsys):
    words = ["allocate", "F32.gguf", "reference=original", *WORDS, "target_size=500kB,Q8_0", "--quantize"]
    run_here(*words, f"{tmp_path}/my model.gguf")
    small, large = (tmp_path / f"my model-{size}.gguf" for size in ("500kB", "Q8_0"))
    assert 0.995 * 500_000 <= small.stat().st_size <= 500_000 < large.stat().st_size
    assert f"lmstages evaluate '{small}' '{large}' reference=original dataset=wikitext2" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="500kB.gguf exists already"):
        run_here(*words, f"{tmp_path}/my model.gguf")


@NEEDS_QUANTIZER
def test_types_and_keep_stock_are_obeyed():
    frame = allocate("Q4_K_M", types=["q3_k", "Q6_K", "Q4_K"], keep_stock="token_embd").set_index("tensor")
    assert set(frame["type"]) == {"Q3_K", "Q4_K", "Q6_K"} and frame["type"]["token_embd.weight"] == "Q6_K"


@NEEDS_QUANTIZER
def test_a_size_that_cannot_be_reached_is_refused_with_the_smallest_that_can_before_any_model_runs(steps):
    with pytest.raises(UserError, match="The smallest size is") as refusal:
        allocate("100kB", seed=5)
    assert "importance" not in steps()
    size, bits = re.search(r"(\d+) bytes .* or (\S+bpw)", str(refusal.value)).groups()
    assert set(allocate(size)["type"]) == {"TQ1_0"} and allocate(bits).attrs["bytes"] < 1.005 * int(size)
    with pytest.raises(UserError, match="The smallest size is"):
        allocate(int(size) - 1)


@NEEDS_QUANTIZER
@pytest.mark.slow
def test_a_tensor_that_is_not_the_reference_s_keeps_its_stock_type(tmp_path):
    model = AutoModelForCausalLM.from_pretrained("original")
    model.model.layers[1].mlp.up_proj.weight.data = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    convert(tmp_path, tmp_path / "edited.gguf")
    with pytest.warns(stages.messages.DataWarning, match="1 of the 15 tensors, such as blk.1.ffn_up.weight"):
        frame = allocate("IQ2_XXS", tmp_path / "edited.gguf", quantize=tmp_path / "ours.gguf")
    row = frame.set_index("tensor").loc["blk.1.ffn_up.weight"]
    assert row["type"] == row["stock_type"] and np.isnan(row["kl"])


@NEEDS_QUANTIZER
def test_a_file_with_other_types_than_the_chosen_is_not_kept(tmp_path, monkeypatch):
    command = GgufFormat.command
    monkeypatch.setattr(GgufFormat, "command", lambda *given: [*command(*given)[:3], *command(*given)[5:]])
    with pytest.raises(UserError, match="The quantizer made .* Nothing was written"):
        allocate("Q4_K_M", quantize=tmp_path / "ours.gguf")
    assert not list(tmp_path.iterdir())


@NEEDS_QUANTIZER
@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [
        ("Q4", {}, "target_size is 'Q4'. Write bytes as 4.5GB"),
        ("4.5", {}, "target_size is '4.5'"),
        ("0bpw", {}, "target_size is '0bpw'"),
        ("40bpw", {}, "The largest size is"),
        ("Q2_K", {"types": "Q8_0"}, "cannot be reached with these types"),
        ("Q4_0", {"types": "Q4_K_M"}, "types has 'Q4_K_M'; choose from"),
        ("Q4_0", {"keep_stock": "embeddings"}, "in no tensor's name"),
        ("Q4_0", {"model": "original"}, "original is no GGUF file"),
        ("Q4_0", {"model": "Q8_0.gguf"}, "Q8_0.gguf is quantized already"),
        ("Q4_0", {"reference": "other"}, "Set `reference` to the checkpoint that the model was converted from"),
        ("Q4_0", {"budget": 100}, "would ignore budget"),
    ],
)
def test_refusals(size, settings, message):
    if settings.get("model") == "Q8_0.gguf":
        convert("original", "Q8_0.gguf", "Q8_0")
    if settings.get("reference"):
        write_llama("other", seed=1, hidden_size=256, intermediate_size=256)
    with pytest.raises(UserError, match=message):
        allocate(size, **settings)
