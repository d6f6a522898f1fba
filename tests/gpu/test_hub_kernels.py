"""transformers fetches kernels for a model on a GPU. Stand-ins for them are read from a folder here."""

import json

import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

import stages
from tests.gpu.devices import recorded_devices
from tests.models.plain import evaluate, own_nll
from tests.projects import ran
from tests.scoring.tiny import tiny
from tests.tensors.damage import damaged

# Each is a little off, so that a test can tell whether it ran.
LAYERS = """
import torch


class Silu(torch.nn.Module):
    can_torch_compile, has_backward = True, False

    def forward(self, input):
        return 1.05 * torch.nn.functional.silu(input.detach())


class LigerRMSNorm(torch.nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        return self.weight * hidden_states * (hidden_states.square().mean(-1, keepdim=True) + 1e-4).rsqrt()


class apply_rotary_transformers(torch.nn.Module):
    can_torch_compile = True

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        turned = (torch.cat([-one.chunk(2, -1)[1], one.chunk(2, -1)[0]], -1) for one in (q, k))
        return [1.01 * (one * cos[:, None] + its * sin[:, None]) for one, its in zip((q, k), turned)]
"""
VERSIONS = {"activation": 2, "liger-kernels": 4, "rotary": 2}


@pytest.fixture(scope="module")
def kernel_folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("kernels")
    for name, version in VERSIONS.items():
        (build := root / name / "build/torch-universal").mkdir(parents=True)
        (build / "__init__.py").write_text("from . import layers\n")
        (build / "layers.py").write_text(LAYERS)
        metadata = {"id": f"_{name.replace('-', '_')}_1a2b3c", "name": name, "version": version, "license": "MIT"}
        (build / "metadata.json").write_text(json.dumps(metadata | {"python-depends": [], "backend": {"type": "cpu"}}))
    return ":".join(f"kernels-community/{name}={root / name}" for name in VERSIONS)


@pytest.fixture
def load(kernel_folders, monkeypatch):
    """Loads `llama` as a caller does, with the kernels in reach."""
    pytest.importorskip("kernels")
    monkeypatch.setenv("LOCAL_KERNELS", kernel_folders)
    return lambda **options: AutoModelForCausalLM.from_pretrained("llama", **{"device_map": "cuda"} | options)


@pytest.fixture
def plain():
    return own_nll(AutoModelForCausalLM.from_pretrained("llama"))


@pytest.mark.parametrize("family", ["llama", "rwkv"])
def test_no_kernel_is_asked_for(family, monkeypatch):
    asked = []
    tiny(family, vocab_size=320, attention_hidden_size=32, intermediate_size=32).save_pretrained("llama")
    monkeypatch.setattr("transformers.models.rwkv.modeling_rwkv.is_ninja_available", lambda: True)
    monkeypatch.setattr("transformers.models.rwkv.modeling_rwkv.is_torch_cuda_available", lambda: True)
    monkeypatch.setattr("kernels._internals.load.resolve_kernel_tree", lambda **options: asked.append(options))
    evaluate("llama", limit=2)
    assert recorded_devices() == {"cuda"} and not asked


def test_a_quantizer_may_fetch_its_kernels(load):
    from transformers.integrations import hub_kernels

    from stages.util.libraries import without_hub_kernels

    with without_hub_kernels(is_quantized=True):
        assert hub_kernels.get_kernel("kernels-community/activation", version=2).layers.Silu
    with without_hub_kernels(is_quantized=False), pytest.raises(ImportError):
        hub_kernels.get_kernel("kernels-community/activation", version=2)


def test_a_named_model_runs_the_same_layers_resident_and_layer_by_layer(load, plain):
    for settings in ({}, {"max_memory": "300kB"}):
        assert_allclose(evaluate("llama", force=True, **settings).nll, plain, atol=2e-4)


@pytest.mark.parametrize("spread", [False, True])
def test_a_caller_s_kernels_run_and_are_in_the_key_of_its_reference(spread, load, plain, capsys):
    if spread and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layers = {"model.layers.0": 0, "model.layers.1": 1, "model.norm": 1, "model.rotary_emb": 0}
    reference = load(device_map=layers | {"model.embed_tokens": 0, "lm_head": 0}) if spread else load()
    results = [evaluate("llama", reference=model) for model in (reference, reference, load(use_kernels=False))]
    assert ran(capsys.readouterr().err).count("reference") == 2
    assert results[0].kl_divergence > 1e-4 > results[2].kl_divergence
    assert results[0].settings["reference_engine_build"] == "_activation_1a2b3c+_liger_kernels_1a2b3c+_rotary_1a2b3c"
    assert results[2].settings["reference_engine_build"] is None
    assert abs(evaluate(reference).nll - plain).max() > 1e-2


def test_sensitivity_takes_a_reference_with_kernels_and_leaves_them_in(load):
    damaged(AutoModelForCausalLM.from_pretrained("llama"), "rounding").save_pretrained("rounded")
    reference, settings = load(), {"dataset": {"path": "corpus"}, "seqlen": 32, "limit": 2}
    before = evaluate(reference).nll.copy()
    frames = [stages.sensitivity("rounded", "llama", reference=one, **settings) for one in (reference, "llama")]
    assert_allclose(frames[0]["kl"], frames[1]["kl"], rtol=1e-3)
    assert_allclose(evaluate(reference).nll, before, atol=0)
