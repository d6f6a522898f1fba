"""Checkpoints: loading, offload, and parts that are resumed or run on Ray."""

import gc
import json
import os
import pickle
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, T5Config, ViTConfig

from stages.messages import UserError
from stages.models.checkpoint import Checkpoint
from stages.models.model import Hardware
from stages.models.pytorch.fingerprint import fingerprint
from stages.scoring.run_options import RunOptions
from stages.util.executor import Executor
from tests.scoring.tiny import FAMILIES, checkpoint, how_it_ran, job, plain_nll, run, save_reference, tiny

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def folder(tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def loaded(monkeypatch):
    """Weak references to the models that were loaded."""
    models, load = [], Checkpoint.load

    def remembering(checkpoint, job):
        found = load(checkpoint, job)
        models.append(weakref.ref(found.module))
        return found

    monkeypatch.setattr(Checkpoint, "load", remembering)
    return models


def on_cpu(folder, **settings):
    return run(checkpoint(folder), device="cpu", **settings)


@pytest.mark.parametrize(("asked", "used"), [("auto", "float32"), ("float16", "float16"), ("bfloat16", "bfloat16")])
def test_the_dtype_that_was_used_is_recorded(asked, used, tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path)
    options = checkpoint(tmp_path).resolve(RunOptions(dtype=asked), Hardware("cpu", None), None)
    assert on_cpu(tmp_path, dtype=options.dtype).facts["dtype"] == used


def test_a_local_run_loads_once_keeps_nothing_and_sees_a_changed_folder(folder, loaded):
    for seed in (0, 1):
        tiny(seed=seed).save_pretrained(folder)
        assert_allclose(on_cpu(folder).arrays["nll"], plain_nll(tiny(seed=seed)), atol=3e-5)
        assert [model() for model in loaded] == [None] * (seed + 1)


def finished_parts(executor):
    return [path for path in sorted(executor.checkpoints.iterdir()) if "nll" in np.load(path)]


def test_finished_parts_are_not_run_again_whatever_the_batch_size(folder, tmp_path, loaded):
    executor = Executor(checkpoints=tmp_path / "parts")
    first = on_cpu(folder, executor=executor)
    parts = finished_parts(executor)
    assert len(parts) == 3
    again = on_cpu(folder, executor=executor, batch_size=1)
    assert len(loaded) == 1 and again.facts == first.facts
    assert_array_equal(again.arrays["nll"], first.arrays["nll"])
    parts[1].write_bytes(parts[1].read_bytes()[:100])
    assert_array_equal(on_cpu(folder, executor=executor).arrays["nll"], first.arrays["nll"])
    assert len(loaded) == 2


def test_parts_of_different_dtypes_are_not_mixed(folder, tmp_path):
    executor = Executor(checkpoints=tmp_path / "parts")
    on_cpu(folder, executor=executor)
    finished_parts(executor)[0].unlink()
    with pytest.raises(UserError, match="Set `dtype`"):
        on_cpu(folder, dtype="bfloat16", executor=executor)


@dataclass(frozen=True)
class Counted(Checkpoint):
    def load(self, job):
        with Path(self.name, "loads").open("a") as file:
            print(os.getpid(), file=file)
        return super().load(job)


def test_a_ray_worker_loads_each_model_once(folder, tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    model, executor = checkpoint(folder, Counted), Executor("ray", workers=1)
    ray.shutdown()
    try:
        reference = save_reference(model, tmp_path / "reference", executor=executor, device="cpu")
        tiny(seed=1).save_pretrained(folder)
        arrays = run(model, executor=executor, reference=reference, device="cpu").arrays
        with pytest.raises(UserError, match="tokenizer does not match"):
            on_cpu(folder, executor=executor, vocab_size=1000)
    finally:
        ray.shutdown()
    assert_allclose(arrays["nll"], plain_nll(tiny(seed=1)), atol=3e-5)
    assert_allclose(arrays["reference_nll"], plain_nll(tiny()), atol=3e-5)
    loads = (folder / "loads").read_text().split()
    assert 2 <= len(loads) <= 2 * len(set(loads)) and str(os.getpid()) not in loads


@pytest.mark.parametrize("head", ["cpu", "disk"])
def test_a_model_offloaded_to_disk(head, folder, tmp_path):
    places = {"model.embed_tokens": "disk", "model.layers": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    options = {"device_map": places | {"lm_head": head}, "offload_folder": tmp_path / "offload"}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    offloaded = [weight.is_meta for weight in model.parameters()]
    scores = run(model, reference=save_reference(model, tmp_path / "reference"))
    assert how_it_ran(scores) == ("float32", "cpu", True)
    for name in ("nll", "reference_nll"):
        assert_allclose(scores.arrays[name], plain_nll(tiny()), atol=3e-5)
    assert fingerprint(model, 32) == fingerprint(AutoModelForCausalLM.from_pretrained(folder), 32)
    assert any(offloaded) and offloaded == [weight.is_meta for weight in model.parameters()]


@pytest.mark.newest  # accelerate 0.27 cannot run such a model
@pytest.mark.parametrize("embedding, head", [("disk", "disk"), ("cpu", "cpu")])
def test_tied_weights_count_once_in_a_model_that_is_offloaded_to_disk(embedding, head, tmp_path):
    resident = tiny(tie_word_embeddings=True)
    resident.save_pretrained(tmp_path)
    places = {"model.embed_tokens": embedding, "model.layers": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    options = {"device_map": places | {"lm_head": head}, "offload_folder": tmp_path / "offload"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    for facts in (run(model).facts, run(model).facts):  # a forward pass makes new stand-ins for the weights
        assert (facts["parameters"], facts["size_bytes"]) == (resident.num_parameters(), 4 * resident.num_parameters())


@pytest.mark.skipif(torch.cuda.is_available(), reason="the model would fit on the GPU")
def test_device_auto_offloads_what_does_not_fit_and_clears_up(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 90_000}))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert "disk" in checkpoint(folder).load(job(device="auto")).module.hf_device_map.values()
    assert_allclose(run(checkpoint(folder), device="auto").arrays["nll"], plain_nll(tiny()), atol=3e-5)
    gc.collect()
    assert not list(tmp_path.glob("lmstages-offload-*"))


@pytest.mark.newest
def test_a_quantized_checkpoint(folder, tmp_path):
    weights = load_file(folder / "model.safetensors")
    expected = tiny()
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights[name], weights[f"{name}_scale_inv"] = (weights[name] / scale).to(torch.float8_e4m3fn), scale.view(1, 1)
        expected.get_parameter(name).data = weights[name].float() * scale
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_allclose(on_cpu(folder).arrays["nll"], plain_nll(expected), atol=1e-4)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def without_head(folder):
    tiny().model.save_pretrained(folder)


def pickled(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Path("not a tensor"), protocol=2))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without_head, "lacks 1 of the weights.*lm_head.weight"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Cannot load.*no file named"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "Cannot load"),
        (lambda folder: (folder / "config.json").unlink(), "Cannot load"),
        (pickled, "Cannot load"),
        (lambda folder: edit_config(folder, intermediate_size=64), "other shapes.*down_proj"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "aqlm"}), "Cannot load.*aqlm"),
        (lambda folder: edit_config(folder, model_type="own", auto_map={"AutoConfig": "a.B"}), "trust_remote_code"),
        (lambda folder: T5Config().save_pretrained(folder), "encoder-decoder"),
        (lambda folder: ViTConfig().save_pretrained(folder), "Cannot load.*causal language model"),
        (lambda folder: tiny("bert", **FAMILIES["gpt_neox"]).save_pretrained(folder), "not a causal"),
    ],
)
def test_a_checkpoint_that_cannot_be_scored_says_why(spoil, message, folder):
    spoil(folder)
    with pytest.raises(UserError, match=message):
        on_cpu(folder)


def test_a_long_seqlen_is_refused_before_the_weights_are_read(folder, loaded):
    with pytest.raises(UserError, match="context of 64"):
        on_cpu(folder, seqlen=128)
    assert not loaded


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"device": "cuda:99"}])
def test_a_bad_device_is_named(options, folder):
    with pytest.raises(UserError, match=next(iter(options))):
        run(checkpoint(folder), **options)
