"""The options of the model and of the reference are those that really ran, and so are the sizes."""

import copy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM

import stages
from stages.messages import DataWarning
from tests.models.plain import evaluate
from tests.projects import edit_json, perplexity_in, ran, run_here, words_of, write_model, write_tokenizer
from tests.scoring.tiny import FAMILIES, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*is compared with itself")


def load(dtype=torch.float32, folder="llama"):
    return AutoModelForCausalLM.from_pretrained(folder).to(dtype)


def as_loaded(folder="llama"):
    """In the checkpoint's dtype, with rotary frequencies in float32."""
    return AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto")


@pytest.fixture
def half():
    """Stores `llama` in bfloat16."""
    load(torch.bfloat16).save_pretrained("llama")


def dtypes(result):
    return result.settings["dtype"], result.settings["reference_dtype"]


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_auto_gives_this_machine_s_dtype_and_a_command_that_repeats_it_on_the_other(half, order, monkeypatch):
    def on_machine(has_gpu):
        monkeypatch.setattr("stages.run.memo.RecordingPins.has_gpu", lambda _: has_gpu)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" * has_gpu)

    results = {}
    for has_gpu in order:
        on_machine(has_gpu)
        results[has_gpu] = evaluate("llama", reference="llama")
    assert (dtypes(results[True]), dtypes(results[False])) == (("bfloat16",) * 2, ("float32",) * 2)
    assert results[True].perplexity != results[False].perplexity
    for has_gpu, result in results.items():
        on_machine(not has_gpu)
        assert perplexity_in(run_here("evaluate", *words_of(result.command))) == result.perplexity


def test_auto_shares_the_scores_of_the_dtype_that_it_stands_for(capsys):
    evaluate("llama", device="cpu")
    capsys.readouterr()
    evaluate("llama", dtype="float32")
    assert ran(capsys.readouterr().err) == []


def test_an_untouched_model_in_memory_does_not_diverge_from_its_checkpoint(half):
    for result in (evaluate(as_loaded(), reference="llama"), evaluate("llama", reference=as_loaded())):
        assert result.kl_divergence == 0 and dtypes(result) == ("bfloat16", "bfloat16")


def test_a_noise_floor_needs_reference_dtype_and_its_command_has_it():
    with pytest.warns(DataWarning, match="compared with itself.*reference_dtype"):
        assert evaluate("llama", reference="llama", dtype="bfloat16").kl_divergence == 0
    result = evaluate("llama", reference="llama", dtype="bfloat16", reference_dtype="float32")
    assert result.kl_divergence > 1e-5 and dtypes(result) == ("bfloat16", "float32")
    assert run_here("evaluate", *words_of(result.command)) == result.folder
    assert dtypes(evaluate(load(torch.bfloat16), reference="llama", reference_dtype="float32")) == dtypes(result)
    assert dtypes(evaluate("llama", reference=load(), dtype="bfloat16")) == dtypes(result)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (load, {"dtype": "bfloat16"}, "dtype=bfloat16, but the model is in memory in float32"),
        (load, {"dtype": "bfloat16", "reference": "llama"}, "set reference_dtype"),
        (lambda: "llama", {"reference_dtype": "bfloat16", "reference": load}, "the reference is in memory in float32"),
        (lambda: "llama", {"reference_dtype": "bfloat16"}, "needs a reference"),
        (lambda: lambda ids: None, {"dtype": "bfloat16"}, "cannot apply"),
    ],
)
def test_a_dtype_that_cannot_be_obeyed_is_refused(model, settings, message):
    settings = {key: value() if callable(value) else value for key, value in settings.items()}
    with pytest.raises(stages.UserError, match=message):
        evaluate(model(), "llama", **settings)


def test_scores_from_another_transformers_are_served_with_that_version_named(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("stages.models.pytorch.session.library_version", lambda _: "4.0.1")
        with pytest.warns(DataWarning):
            evaluate("llama", reference="llama")
    capsys.readouterr()
    with pytest.warns(DataWarning, match="made under transformers 4.0.1"):
        old = evaluate("llama", reference="llama")
    assert ran(capsys.readouterr().err) == []
    assert old.settings["transformers_version"] == old.settings["reference_transformers_version"] == "4.0.1"
    new = evaluate("llama", reference="llama", force=True)
    assert "4.0.1" not in new.settings.values() and ran(capsys.readouterr().err) == ["reference", "score", "evaluate"]


def test_a_forced_sweep_runs_its_reference_once(capsys):
    shutil.copytree("llama", "twin")
    edit_json("twin/config.json", use_cache=False)
    words = ["-m", "model=llama,twin", "reference=llama", "dataset.path=corpus"]
    run_here("evaluate", *words)
    capsys.readouterr()
    run_here("evaluate", "--force", *words)
    assert ran(capsys.readouterr().err) == ["reference", "score", "evaluate", "score", "evaluate"]


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_masks_and_a_second_copy_of_a_tied_weight_are_no_weights(file):
    weights = load_file(write_model(Path("gpt2")) / "model.safetensors")
    weights["transformer.h.0.attn.bias"] = torch.ones(1, 1, 32, 32)
    weights["lm_head.weight"] = weights["transformer.wte.weight"].clone()
    Path("gpt2/model.safetensors").unlink()
    torch.save(weights, f"gpt2/{file}") if file.endswith("bin") else save_file(
        weights, f"gpt2/{file}", {"format": "pt"}
    )
    result = evaluate(load(folder="gpt2"), reference="gpt2")
    assert result.bits_per_weight == result.reference_bits_per_weight == 32


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("running", [torch.float32, torch.bfloat16])
def test_an_untouched_or_pruned_copy_has_its_reference_s_size(stored, running):
    load(stored).save_pretrained("llama")
    model = load(running)
    pruned = copy.deepcopy(model)
    for name in ("model.layers.0.mlp.up_proj", "lm_head"):
        prune.l1_unstructured(pruned.get_submodule(name), "weight", 0.5)
    for candidate in (model, pruned):
        result = evaluate(candidate, reference="llama")
        assert (result.size_bytes, result.parameters) == (result.reference_size_bytes, result.reference_parameters)
        assert result.bits_per_weight == 8 * min(stored.itemsize, running.itemsize)


def test_a_given_size_gives_bits_per_weight():
    model = load()
    size = model.num_parameters() // 2
    assert evaluate(model, size_bytes=size).bits_per_weight == 4
    function = evaluate(lambda ids: model(torch.from_numpy(ids)).logits, "llama", reference="llama", size_bytes=size)
    assert function.bits_per_weight == 4


def test_a_tokenizer_in_which_the_config_s_special_ids_are_text_is_refused():
    model = tiny("gpt_neox", **FAMILIES["gpt_neox"], vocab_size=320, bos_token_id=319, eos_token_id=319)
    model.save_pretrained("bare")
    for candidate in ("bare", model):
        with pytest.raises(stages.UserError, match="has none of its own: its config has 319 as a BOS or EOS id"):
            evaluate(candidate, "llama")
    write_tokenizer("bare")  # a tokenizer of its own counts for more than its config
    assert evaluate("bare", "llama").tokens_scored == evaluate(tiny(vocab_size=320), "llama").tokens_scored


@pytest.mark.parametrize(("method", "advice"), [("gptq", "optimum gptqmodel"), ("aqlm", "aqlm")])
def test_a_quantized_folder_without_its_package_says_what_to_install(method, advice, monkeypatch):
    for package in ("optimum.gptq", "gptqmodel", "auto_gptq", "aqlm"):
        monkeypatch.setitem(sys.modules, package, None)
    edit_json("llama/config.json", quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(stages.UserError, match=f"pip install {advice}"):
        evaluate("llama")
