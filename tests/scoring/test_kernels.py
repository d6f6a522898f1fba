"""The shortcuts for a GPU, run on a CPU: the fused norm, the head's product, and the softmax kernel."""

import os
import subprocess
import sys
from types import MethodType

import pytest
import torch
from numpy.testing import assert_allclose

from stages.models.pytorch import fused
from stages.scoring import head as product
from stages.scoring import logits_session
from stages.scoring.head import Head
from stages.scoring.softmax import Softmax
from tests.projects import ROOT
from tests.scoring.tiny import Stub, run, save_reference, tiny

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def norms(monkeypatch):
    """Turns the fused norm on, and is the shapes that it was given."""
    if not hasattr(torch.nn.functional, "rms_norm"):
        pytest.skip("needs a torch that has rms_norm")
    shapes, norm = [], torch.nn.functional.rms_norm

    def watched(x, *rest, **options):
        shapes.append(x.shape)
        return norm(x, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "rms_norm", watched)
    monkeypatch.setattr(fused, "NORM_DEVICES", ("cpu",))
    fused._norm_agrees.cache_clear()
    yield shapes
    fused._norm_agrees.cache_clear()


def unfused(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "NORM_DEVICES", ())
        return run(model).arrays["nll"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family, is_fused", [("llama", True), ("qwen3", True), ("gemma2", False)])
def test_only_a_copy_of_llama_s_norm_is_fused(family, is_fused, dtype, norms):
    model = tiny(family).to(dtype)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.copy_(torch.linspace(0.5, 1.5, len(weight)))
    assert_allclose(run(model).arrays["nll"], unfused(model), atol=1e-5)
    assert any(len(shape) > 2 for shape in norms) == is_fused
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_wrappers_that_a_quantizer_adds_in_the_first_pass_are_used_and_kept(family):
    """compressed-tensors wraps each layer's own method when it unpacks the weights."""

    def wrap_layers(model, _):
        hook.remove()
        for layer in model.modules():
            if type(layer).__name__ in ("LlamaRMSNorm", "NewGELUActivation"):
                layer.forward = MethodType(lambda layer, x, own=layer.forward.__func__: 2 * own(layer, x), layer)

    model = tiny(family)
    before = run(model).arrays["nll"]
    hook = model.register_forward_pre_hook(wrap_layers)
    first, second = (run(model).arrays["nll"] for _ in range(2))
    assert_allclose(first, second, atol=0)
    assert abs(first - before).max() > 1e-3


def test_a_norm_that_rounds_otherwise_is_not_used(norms, monkeypatch):
    def in_half_precision(x, _, __, epsilon):
        return x * (x.pow(2).mean(-1, keepdim=True) + epsilon).rsqrt()

    monkeypatch.setattr(torch.nn.functional, "rms_norm", in_half_precision)
    model = tiny().bfloat16()
    assert_allclose(run(model).arrays["nll"], unfused(model), atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("card", ["multiplies into float32", "refuses the type", "lacks the argument", "rounds"])
def test_the_head_s_product_is_exact_on_every_card(card, dtype, monkeypatch, request):
    direct_calls, plain_product = [], torch.mm

    def mm(left, right, out_dtype=None):
        if out_dtype is None:
            return plain_product(left, right)
        direct_calls.append(left.shape)
        if card in ("refuses the type", "lacks the argument"):
            raise RuntimeError() if card == "refuses the type" else TypeError()
        exact = plain_product(left.float(), right.float())
        return exact.to(dtype).float() if card == "rounds" else exact

    head, states = Head(300, tiny().lm_head.weight.detach().to(dtype), exact=True), torch.ones(5, 32, dtype=dtype)
    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(product, "DIRECT_DEVICES", ("cpu",))
    request.addfinalizer(product._multiplies_directly.cache_clear)
    assert_allclose(head.logits(states), states.double() @ head.weight.double().T, atol=1e-5)
    assert (states.shape in direct_calls) == (card == "multiplies into float32")


@pytest.fixture
def kernel_allowed(monkeypatch):
    monkeypatch.setattr(logits_session, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(logits_session, "MIN_LOGITS", 0)


class Wrong(Softmax):
    def add(self, block, start):
        super().add(block * 1.01, start)


class Broken(Softmax):
    def add(self, block, start):
        raise OSError("no compiler")


@pytest.mark.parametrize("kernel, message", [(Wrong, "gives other values"), (Broken, "does not run here")])
def test_a_faulty_kernel_gives_way_to_torch(kernel, message, kernel_allowed, monkeypatch, capsys):
    monkeypatch.setattr(logits_session, "find_spec", lambda _: None)
    expected = run(tiny()).arrays["nll"]
    monkeypatch.setattr(logits_session, "find_spec", lambda _: True)
    monkeypatch.setitem(sys.modules, "stages.scoring.softmax_kernel", type("module", (), {"KernelSoftmax": kernel}))
    assert_allclose(run(tiny()).arrays["nll"], expected, atol=0)
    assert capsys.readouterr().err.count(message) == 1


def without_some_ids(model):
    return Stub(lambda ids: model(ids).logits.index_fill(2, torch.tensor([0, 1, 2]), -torch.inf))


MODELS = {
    "plain": lambda seed: tiny(seed=seed),
    "capped": lambda seed: tiny("gemma2", seed),
    "half": lambda seed: tiny(seed=seed).bfloat16(),
    "padded": lambda seed: tiny(seed=seed, vocab_size=300 + 20 * seed),
    "ruled out": lambda seed: without_some_ids(tiny(seed=seed)),
}


@pytest.mark.runtimes
@pytest.mark.parametrize("kind", MODELS)
def test_the_kernel_gives_torch_s_figures(kind, request, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(pytest.importorskip("stages.scoring.softmax_kernel"), "STEP", 32)
    logits = "model" if kind == "half" else "float32"
    model, reference = MODELS[kind](0), save_reference(MODELS[kind](1), tmp_path, logits=logits)
    calls = [{"accuracy": True}, {}, {"reference": reference}]
    expected = [run(model, logits=logits, **options).arrays for options in calls]
    request.getfixturevalue("kernel_allowed")
    for options, arrays in zip(calls, expected, strict=True):
        found = run(model, logits=logits, **options).arrays
        for name, values in arrays.items():
            assert_allclose(found[name], values, atol=1e-5)
    assert "kernel" not in capsys.readouterr().err


COMPILE = """
import itertools, triton
from triton.backends.compiler import GPUTarget
from stages.scoring.softmax_kernel import STEP, WARPS, add_rows

for kind, paired, capability in itertools.product(("*fp32", "*bf16"), (False, True), (80, 90)):
    softmax = [kind, "i32", "*fp32", "*fp32", "*fp32", "*i64"]
    types = [*softmax, *softmax, "*fp32", "*i64", "i32", "i32", "constexpr", "constexpr"]
    source = triton.compiler.ASTSource(add_rows, dict(zip(add_rows.arg_names, types)), {"PAIRED": paired, "STEP": STEP})
    assert triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": WARPS}).asm["cubin"]
"""


@pytest.mark.runtimes
def test_the_kernel_compiles_for_an_a100_and_an_h100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", COMPILE], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.runtimes
def test_a_command_that_has_imported_triton_ends_without_a_report_of_leaks(tmp_path):
    pytest.importorskip("triton")
    script = "import runpy, triton; runpy.run_module('stages.evaluate', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", script, "--help"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
