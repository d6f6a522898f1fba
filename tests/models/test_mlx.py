"""Folders, repositories and modules of MLX."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

from stages import UserError
from tests.corpus.hub import Hub
from tests.models.plain import evaluate, own_nll, windows
from tests.projects import command, contents, edit_json, folder_of, perplexity_in, ran, run_here, words_of
from tests.scoring.ggufs import write_llama

mlx_lm = pytest.importorskip("mlx_lm", reason="needs the `mlx` extra")
mx = pytest.importorskip("mlx.core")


def convert(source="llama", **options):
    mlx_lm.convert(source, "mlx", **{"quantize": True, "q_group_size": 32} | options)
    return "mlx"


def mlx_nll(model):
    ids = mx.array(windows().numpy())
    logits = model(ids[:, :-1]).astype(mx.float32)
    return np.array(mx.logsumexp(logits, -1) - mx.take_along_axis(logits, ids[:, 1:, None], -1)[..., 0]).ravel()


@pytest.mark.parametrize("tied", [True, False])
def test_a_folder_is_scored_cached_and_sized(tied, capsys):
    original = AutoModelForCausalLM.from_pretrained(write_llama("original", tie_word_embeddings=tied))
    result = evaluate(convert("original"), reference="original")
    assert_allclose(result.nll, mlx_nll(mlx_lm.load("mlx")[0]), atol=1e-4)
    assert 0 < result.kl_divergence < 1 and result.settings["engine"] == "mlx"
    assert result.size_bytes == sum(one.nbytes for one in mx.load("mlx/model.safetensors").values())
    assert result.parameters == original.num_parameters()
    capsys.readouterr()
    assert perplexity_in(run_here("evaluate", *words_of(result.command))) == result.perplexity
    assert "score" not in ran(capsys.readouterr().err)


def test_an_unquantized_folder_gives_the_checkpoint_s_losses_also_as_the_reference():
    result = evaluate("llama", reference=convert(quantize=False))
    assert_allclose(result.array("reference_nll"), own_nll(AutoModelForCausalLM.from_pretrained("llama")), atol=1e-4)
    assert result.kl_divergence < 1e-6 and result.settings["reference_engine"] == "mlx"


def test_logits_stay_in_float32_unless_the_model_s_rounding_is_asked_for():
    exact, rounded = evaluate(convert(dtype="bfloat16")), evaluate("mlx", logits="model")
    assert_allclose(rounded.nll, mlx_nll(mlx_lm.load("mlx")[0]), atol=1e-4)
    assert (exact.settings["dtype"], exact.settings["logits"]) == ("bfloat16", "float32")
    assert 1e-4 < np.abs(exact.nll - rounded.nll).mean() < 0.05


def test_its_model_and_tokenizer_objects_are_left_as_they_were():
    model, tokenizer = mlx_lm.load(convert())
    model.train()
    result, folder = evaluate(model, tokenizer), evaluate("mlx")
    assert (result.perplexity, result.size_bytes) == (pytest.approx(folder.perplexity), folder.size_bytes)
    assert model.training and "as_linear" not in vars(model.model.embed_tokens)
    assert evaluate("llama", reference=model).reference_perplexity == pytest.approx(folder.perplexity)
    model.model.norm.weight = model.model.norm.weight * 2
    assert evaluate(model, tokenizer).weights != result.weights


def test_a_repository_on_the_hub(tmp_path):
    with Hub() as hub:
        hub.add("team/mlx", {str(path): content for path, content in contents(Path(convert())).items()})
        done = command("evaluate", "team/mlx", "dataset.path=corpus", "seqlen=32", **hub.environment(tmp_path / "hub"))
    assert perplexity_in(folder_of(done)) == pytest.approx(evaluate("mlx").perplexity)


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (lambda: shutil.copy("mlx/model.safetensors", "mlx/model-old.safetensors"), {}, "also load model-old"),
        (lambda: edit_json("mlx/config.json", model_file="model.py"), {}, "trust_remote_code"),
        (lambda: edit_json("mlx/config.json", num_hidden_layers=3), {}, "Missing"),
        (lambda: None, {"seqlen": 65}, "beyond the model's context"),
        (lambda: None, {"kv_cache": "q8_0"}, "would ignore kv_cache"),
    ],
)
def test_refusals_come_before_the_reference_runs(spoil, settings, message, monkeypatch):
    convert()
    spoil()
    monkeypatch.setattr("stages.scoring.scorer.write_reference", None)
    with pytest.raises(UserError, match=message):
        evaluate("mlx", reference="llama", **settings)


def test_without_mlx_the_extra_is_named(monkeypatch):
    monkeypatch.setattr("stages.models.mlx.library_version", lambda _: None)
    with pytest.raises(UserError, match="`mlx` extra"):
        evaluate(convert(), reference="llama")
