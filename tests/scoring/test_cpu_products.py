"""Products through oneDNN equal torch's own, whichever library is the faster on this machine."""

import time

import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

from stages.models.memory import MemoryModel
from stages.scoring import cpu_products
from stages.scoring.cpu_products import fast_products, linear
from stages.scoring.scorer import sample_replies
from stages.scoring.session import Sampling
from stages.tensors.measure import measure
from stages.util.executor import Executor
from tests.scoring.tiny import FAMILIES, checkpoint, job, plain_nll, run, save_reference, tiny
from tests.tensors.damage import damaged

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="needs torch with oneDNN")
CHOICE = cpu_products.onednn_is_faster


@pytest.fixture
def products(monkeypatch):
    """Sends even the smallest products to oneDNN, and is the shapes of their weights."""
    shapes, own = [], cpu_products.onednn_linear
    monkeypatch.setattr(cpu_products, "onednn_linear", lambda *values: shapes.append(values[1].shape) or own(*values))
    monkeypatch.setattr(cpu_products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu_products, "MIN_WORK", 0)
    monkeypatch.setattr(cpu_products, "MIN_ATTENTION", 2)
    return shapes


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_its_own_losses_and_is_left_as_it_was(family, products):
    model = tiny(family)
    expected, addresses = plain_nll(model), [weight.data_ptr() for weight in model.parameters()]
    assert_allclose(run(model).arrays["nll"], expected, atol=3e-5)
    matrices = {tuple(sorted(one.shape[-2:])) for name, one in model.named_parameters() if "proj.weight" in name}
    matrices.discard((2, 64))  # Mamba multiplies this one from the left
    assert products and matrices <= {tuple(sorted(shape)) for shape in products}
    products.clear()
    assert_allclose(plain_nll(model), expected, atol=0)
    assert not products and addresses == [weight.data_ptr() for weight in model.parameters()]


def sampled(_):
    return [
        reply.tolist()
        for reply in sample_replies(MemoryModel(tiny()), job(sampling=Sampling(0, 4, ()), seqlen=48), Executor())[0]
    ]


def by_layer(folder):
    tiny(num_hidden_layers=6).save_pretrained(folder)
    return run(checkpoint(folder), max_memory=150_000).arrays["nll"]


def estimates(_):
    found = measure(MemoryModel(damaged(tiny(), "rounding")), MemoryModel(tiny()), job(), Executor())
    return [row["kl"] for row in found["tensors"]] + [found["kl_divergence"]]


def divergences(folder):
    return run(tiny(seed=1), reference=save_reference(tiny(), folder)).arrays["kl"]


@pytest.mark.parametrize("work", [sampled, divergences, estimates, pytest.param(by_layer, marks=pytest.mark.newest)])
def test_all_other_work_goes_the_same_way(work, products, tmp_path, monkeypatch):
    found = work(tmp_path)
    assert {(48, 32), (32, 48), (300, 32)} <= set(products)
    assert ((32, 300) in products) == (work is estimates)  # the head's backward pass
    monkeypatch.setattr(cpu_products, "onednn_is_faster", lambda: False)
    for values, expected in zip(found, work(tmp_path), strict=True):
        assert_allclose(values, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("tokens", [2, 64, 129, 400])
@pytest.mark.parametrize("heads, key_heads, scale", [(2, 2, None), (6, 2, 0.3), (8, 1, None)])
@pytest.mark.newest  # enable_gqa came with torch 2.5
def test_causal_attention(tokens, heads, key_heads, scale, products):
    query = random(2, tokens, heads, 8).transpose(1, 2)
    key, value = random(2, 2, key_heads, tokens, 8)
    keys, values = (one.repeat_interleave(heads // key_heads, 1) for one in (key, value))
    expected = functional.scaled_dot_product_attention(query, keys, values, is_causal=True, scale=scale)
    with torch.no_grad(), fast_products():
        found = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    assert products
    assert_allclose(found, expected, atol=1e-5)


class Quantized(torch.Tensor):
    pass


def under_autocast():
    with torch.autocast("cpu"):
        return functional.linear(random(4, 8), random(6, 8)).float()


def with_onednn_off():
    with torch.backends.mkldnn.flags(enabled=False):
        return functional.linear(random(4, 8), random(6, 8))


LEFT_TO_TORCH = {
    "half precision": lambda: functional.linear(random(4, 8).bfloat16(), random(6, 8).bfloat16()).float(),
    "a quantizer's tensor": lambda: functional.linear(random(4, 8), random(6, 8).as_subclass(Quantized)),
    "some columns of a weight": lambda: functional.linear(random(4, 8), random(6, 16)[:, :8]),
    "no rows": lambda: functional.linear(random(0, 8), random(6, 8)),
    "arguments by name": lambda: functional.linear(input=random(4, 8), weight=random(6, 8)),
    "a scaled sum": lambda: torch.addmm(random(6), random(4, 8), random(8, 6), alpha=2),
    "a bias for each row": lambda: torch.addmm(random(4, 6), random(4, 8), random(8, 6)),
    "attention to all": lambda: functional.scaled_dot_product_attention(*random(3, 1, 2, 9, 8)),
    "a mask": lambda: functional.scaled_dot_product_attention(*random(3, 1, 2, 9, 8), attn_mask=random(9, 9)),
    "more keys": lambda: functional.scaled_dot_product_attention(
        random(1, 2, 5, 8), *random(2, 1, 2, 9, 8), is_causal=True
    ),
    "autocast": under_autocast,
    "oneDNN turned off": with_onednn_off,
}


@pytest.mark.parametrize("call", LEFT_TO_TORCH)
def test_other_calls_are_left_to_torch(call, products):
    with torch.no_grad(), fast_products():
        found = LEFT_TO_TORCH[call]()
    assert not products and torch.equal(found, LEFT_TO_TORCH[call]())


@pytest.mark.parametrize("trains_weight", [False, True])
def test_gradients(trains_weight, products):
    inputs, weight, bias = random(2, 4, 8).requires_grad_(), random(6, 8), random(6).requires_grad_()
    leaves = [inputs, bias, weight.requires_grad_()] if trains_weight else [inputs, bias]
    both = (
        torch.autograd.grad(one(inputs, weight, bias).square().sum(), leaves) for one in (linear, functional.linear)
    )
    for found, expected in zip(*both, strict=True):
        assert_allclose(found, expected, atol=1e-4)
    assert len(products) == (0 if trains_weight else 2)


@pytest.mark.parametrize(
    "onednn, is_chosen", [("faster", True), ("as fast", False), ("coarse", False), ("absent", False)]
)
def test_onednn_is_chosen_only_where_it_is_right_and_clearly_faster(onednn, is_chosen, monkeypatch):
    clock, own = [0.0], functional.linear

    def product(seconds, inputs, weight):
        clock[0] += seconds
        return own(inputs, weight)

    stand_ins = {
        "faster": lambda *values: product(0.5, *values),
        "as fast": lambda *values: product(0.95, *values),
        "coarse": lambda *values: product(0.1, *values).bfloat16().float(),
        "absent": lambda *values: torch.ops.mkldnn.no_such_product(*values),
    }
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(functional, "linear", lambda *values: product(1, *values))
    monkeypatch.setattr(cpu_products, "onednn_linear", stand_ins[onednn])
    assert CHOICE.__wrapped__() == is_chosen
