"""The scorer gives on a GPU what it gives on a CPU."""

import pytest
import torch
from numpy.testing import assert_allclose

from stages.models.model import Hardware
from stages.scoring.head import Head
from stages.scoring.run_options import RunOptions
from tests.gpu.devices import count_waits
from tests.scoring.tiny import FAMILIES, Stub, checkpoint, how_it_ran, plain_nll, run, save_reference, tiny

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_equals_the_cpu(family):
    model = tiny(family).cuda()
    scores = run(model)
    assert how_it_ran(scores) == ("float32", "cuda", True)
    assert_allclose(scores.arrays["nll"], plain_nll(tiny(family)), atol=2e-3 if family == "mamba" else 2e-4)
    assert all(weight.is_cuda for weight in model.parameters())


@pytest.mark.parametrize("device", [None, "cuda:0", "auto"])
def test_a_checkpoint_keeps_its_dtype_on_a_gpu(device, tmp_path):
    model = tiny().bfloat16()
    model.save_pretrained(tmp_path)
    options = checkpoint(tmp_path).resolve(RunOptions(), Hardware(device, torch.cuda.is_available), None)
    scores = run(checkpoint(tmp_path), device=device, dtype=options.dtype)
    assert (scores.facts["dtype"], scores.facts["device"]) == ("bfloat16", "cuda")
    assert scores.arrays["nll"].mean() == pytest.approx(plain_nll(model.cuda()).mean(), abs=2e-2)


@pytest.mark.parametrize("tied", [True, False])
def test_a_large_checkpoint_runs_layer_by_layer_on_a_gpu(tied, tmp_path, capsys):
    model = tiny(num_hidden_layers=6, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    scores = run(checkpoint(tmp_path), max_memory=sum(weight.nbytes for weight in model.parameters()) // 2)
    assert scores.facts["device"] == "cuda" and "layer by layer" in capsys.readouterr().err
    assert_allclose(scores.arrays["nll"], plain_nll(model), atol=2e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_head_gives_float32_logits(dtype):
    states, weight = torch.randn(2, 300, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    logits = Head(300, weight.cuda(), exact=True).logits(states.cuda())
    assert_allclose(logits.cpu(), states.double() @ weight.double().T, atol=1e-3)


def test_a_reference_from_either_device_serves_the_other(tmp_path):
    on_gpu = run(tiny(seed=1).cuda(), reference=save_reference(tiny(), tmp_path / "cpu"))
    on_cpu = run(tiny(seed=1), reference=save_reference(tiny().cuda(), tmp_path / "gpu"))
    for name in ("nll", "reference_nll", "kl"):
        assert_allclose(on_gpu.arrays[name], on_cpu.arrays[name], atol=2e-4)


def test_more_batches_add_no_synchronization(monkeypatch):
    monkeypatch.setattr("stages.scoring.logits_session.MAX_PART_TOKENS", 1000)
    layers = torch.nn.Sequential(torch.nn.Embedding(300, 8), torch.nn.Linear(8, 300)).cuda()
    model = Stub(layers)

    def waits(batch_size):
        return count_waits(lambda: run(model, batch_size=batch_size))

    assert waits(7) >= waits(1) > 0


@pytest.mark.parametrize("kind", ["module", "function"])
def test_a_model_without_weights_of_its_own_is_waited_for_and_its_device_is_recorded(kind):
    inner = tiny().cuda()

    def logits(ids):
        return inner(torch.as_tensor(ids).cuda()).logits

    scores = run(Stub(logits) if kind == "module" else logits)
    assert scores.facts["device"] == "cuda"
    assert_allclose(scores.arrays["nll"], plain_nll(tiny()), atol=2e-4)


def test_the_softmax_kernel_is_used_and_gives_torch_s_figures(tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")
    model, reference = tiny(seed=1).cuda(), save_reference(tiny(), tmp_path)
    expected = run(model, reference=reference).arrays
    monkeypatch.setattr("stages.scoring.logits_session.MIN_LOGITS", 0)
    for name, values in run(model, reference=reference).arrays.items():
        assert_allclose(values, expected[name], atol=1e-4)
    assert "kernel" not in capsys.readouterr().err
