"""Models in memory that a shortcut would get wrong, exact logits, and plain functions."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from stages.messages import DataWarning
from tests.models.plain import evaluate, own_kl, own_nll, windows
from tests.scoring.tiny import tiny


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained("llama")


def int8(weight):
    scale = weight.abs().amax(1, keepdim=True).clamp_min(1e-6) / 127
    return (weight / scale).round() * scale


def with_instance_forward(head, monkeypatch):
    head.forward = lambda states: functional.linear(states, int8(head.weight))


def with_hook(head, monkeypatch):
    head.register_forward_hook(lambda _, inputs, output: functional.linear(inputs[0], int8(head.weight)))


def with_class_forward(head, monkeypatch):
    def forward(layer, states):
        return functional.linear(states, int8(layer.weight) if layer is head else layer.weight)

    monkeypatch.setattr(torch.nn.Linear, "forward", forward)


@pytest.mark.filterwarnings("ignore:About the reference")
@pytest.mark.parametrize("change", [with_instance_forward, with_hook, with_class_forward])
def test_a_head_that_was_changed_within_rounding_is_still_the_one_that_runs(model, change, monkeypatch):
    original = model.bfloat16()
    changed = copy.deepcopy(original)
    change(changed.lm_head, monkeypatch)
    settings = {"logits": "model", "batch_size": 1}
    assert evaluate(changed, reference=original, **settings).kl_divergence == pytest.approx(
        own_kl(changed, original), rel=0.02
    )
    assert evaluate(original, reference=changed, **settings).kl_divergence == pytest.approx(
        own_kl(original, changed), rel=0.02
    )
    with pytest.warns(DataWarning, match="as it rounds them, in bfloat16"):
        result = evaluate(changed, batch_size=1)
    assert result.settings["logits"] == "model" and np.abs(result.nll - own_nll(changed)).mean() < 1e-4


@pytest.mark.parametrize("offloaded", [False, True])
def test_logits_are_not_rounded_to_half_precision_unless_asked(model, offloaded):
    model.bfloat16()
    with torch.no_grad():
        states = torch.cat([model.model(window[None, :-1])[0][0] for window in windows()])
        logits = states.double() @ model.lm_head.weight.double().T
    exact, rounded = functional.cross_entropy(logits, windows()[:, 1:].flatten(), reduction="none"), own_nll(model)
    if offloaded:
        pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    result = evaluate(model, reference=model, batch_size=1)
    assert_allclose(result.nll, exact, atol=1e-5)
    assert_allclose(np.load(result.folder / "reference_nll.npy"), exact, atol=1e-5)
    assert result.settings["logits"] == "float32" and np.abs(rounded - result.nll).mean() > 1e-3
    assert np.abs(evaluate(model, logits="model", batch_size=1).nll - rounded).mean() < 1e-4


def quantize_dynamic(model):
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8)


def with_one_scale(name):
    def round_all(_, inputs):
        scale = inputs[0].abs().max() / 127
        return (inputs[0] / scale).round() * scale

    return lambda model: model.get_submodule(name).register_forward_pre_hook(round_all) and model


@pytest.mark.parametrize("change", [quantize_dynamic, with_one_scale("lm_head"), with_one_scale("model.norm")])
def test_a_model_whose_scales_span_the_batch_runs_one_window_at_a_time(model, change):
    model = change(model)
    with pytest.warns(DataWarning, match="one window at a time"):
        assert_allclose(evaluate(model, batch_size=8).nll, own_nll(model), atol=1e-4)


@pytest.mark.filterwarnings("error::stages.messages.DataWarning")
def test_a_hook_that_keeps_tokens_apart_leaves_batches_alone(model):
    sizes = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    evaluate(model)
    assert max(sizes) > 3


def test_data_parallel_is_as_the_model_inside(model):
    wrapped = torch.nn.DataParallel(model)
    assert_allclose(evaluate(wrapped, seqlen=None).nll, own_nll(model, 64), atol=1e-4)
    with pytest.raises(stages.UserError, match="context of 64"):
        evaluate(wrapped, seqlen=128)


def test_the_size_counts_tied_weights_once_and_packed_ones_as_what_they_stand_for(model):
    result = evaluate(model)
    assert (result.parameters, result.bits_per_weight) == (model.num_parameters(), pytest.approx(32, abs=0.02))
    untied = tiny(vocab_size=320)
    with pytest.warns(DataWarning):
        packed = evaluate(quantize_dynamic(untied), "llama")
    assert packed.parameters == untied.num_parameters() and 8 < packed.bits_per_weight < 20


def as_function(model, calls=None):
    def logits(ids):
        assert isinstance(ids, np.ndarray) and ids.dtype == np.int64
        if calls is not None:
            calls.append(len(ids))
        return model(torch.from_numpy(ids)).logits.numpy()

    return logits


def test_a_function_is_a_model_and_a_reference(model):
    other, calls = tiny(seed=1, vocab_size=320), []
    result = evaluate(as_function(model, calls), "llama", reference=other, seqlen=None, batch_size=1)
    assert_allclose(result.nll, own_nll(model, 64), atol=1e-4)
    assert set(calls) == {1} and (result.size_bytes, result.bits_per_weight, result.settings["dtype"]) == (None,) * 3
    tokenizer = AutoTokenizer.from_pretrained("llama")
    for reference in (model, other):  # two functions that look alike are never taken for each other
        result = evaluate(as_function(model), tokenizer, reference=as_function(reference))
        assert result.kl_divergence == pytest.approx(own_kl(model, reference), abs=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ids: np.zeros((len(ids), 320)), r"for \[1, 8\] it gave \[1, 320\]"),
        (lambda ids: ids, "no logits"),
        (lambda ids: None, "no logits"),
        (lambda ids: np.zeros((*ids.shape, 50)), "tokenizer does not match"),
        (lambda ids: np.full((*ids.shape, 320), np.nan), "not finite"),
        (lambda ids: 90 * np.eye(320)[ids[:, ::-1]], "not a causal"),
        (42, "not a int"),
        (type("Pipeline", (), {"__call__": print, "__module__": "transformers.pipelines.base"})(), "Pass its `model`"),
    ],
)
def test_a_function_that_gives_no_causal_logits_is_refused(function, message):
    with pytest.raises(stages.UserError, match=message):
        evaluate(function, "llama")


class Windowed(torch.nn.Module):
    def __init__(self, inner, window):
        super().__init__()
        self.inner, self.window = inner, window

    def forward(self, ids):
        back = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
        mask = torch.where((back >= 0) & (back < self.window), 0, torch.finfo(torch.float32).min)
        return self.inner(ids, attention_mask=mask.expand(len(ids), 1, -1, -1)).logits


def in_a_closure(inner, window):
    return lambda ids: Windowed(inner, window)(torch.from_numpy(ids))


def out_of_sight(inner, window):
    """No digest reads a NumPy array in a closure."""
    hidden = np.array([window])
    return lambda ids: Windowed(inner, int(hidden[0]))(torch.from_numpy(ids))


@pytest.mark.newest
@pytest.mark.parametrize("wrap", [Windowed, in_a_closure, out_of_sight])
def test_two_wrappers_of_one_module_are_two_rows(wrap):
    inner = tiny(vocab_size=320)
    result = evaluate(wrap(inner, 8), "llama", reference=wrap(inner, 10**6), name="narrow")
    table = stages.table([result])
    assert len(table) == 2 and table.loc["narrow", ("corpus", "kl_divergence")] == result.kl_divergence > 0.01
    assert (result.weights != result.settings["reference_weights"]) == (wrap is not out_of_sight)
    assert evaluate(wrap(inner, 8), "llama", seqlen=16).weights == result.weights
