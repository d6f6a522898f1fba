import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from stages.messages import UserError
from stages.models.memory import MemoryModel
from stages.models.pytorch.fingerprint import checksum, fingerprint
from stages.models.pytorch.plain import runs_only_library_code
from tests.scoring.tiny import FAMILIES, IDS, PLAN, VOCABULARY, Stub, plain_logits, plain_nll, run, save_reference, tiny

pytestmark = pytest.mark.usefixtures("small_blocks")


class Int8Head(torch.nn.Module):
    def __init__(self, linear, activation=lambda states: states):
        super().__init__()
        self.activation = activation
        self.register_buffer("packed", (linear.weight.data * 100).round().to(torch.int8))

    def forward(self, states):
        return self.activation(states) @ self.packed.T.float() / 100 + torch.linspace(0, 1, len(self.packed))


def quantized(**options):
    model = tiny()
    model.lm_head = Int8Head(model.lm_head, **options)
    return model


def masked(seed=0):
    inner = tiny(seed=seed, vocab_size=400)
    return Stub(lambda ids: inner(ids).logits.index_fill(2, torch.arange(VOCABULARY, 400), -torch.inf))


def assert_compares_as_plainly(model, reference, folder):
    arrays = run(model, reference=folder).arrays
    (ours, targets), (theirs, _) = plain_logits(model), plain_logits(reference)
    shared = min(ours.shape[1], theirs.shape[1])
    log_q, log_p = ours[:, :shared].log_softmax(1), theirs[:, :shared].log_softmax(1)
    assert_allclose(arrays["kl"], (log_p.exp() * (log_p - log_q)).nansum(1), atol=3e-5)
    assert_allclose(arrays["nll"], plain_nll(model), atol=3e-5)
    assert_allclose(arrays["reference_nll"], plain_nll(reference), atol=3e-5)
    assert_array_equal(arrays["agree"], ours.argmax(1) == theirs.argmax(1))
    assert_array_equal(arrays["correct"], ours.argmax(1) == targets)


@pytest.mark.parametrize(
    ("make", "stored_width"),
    [
        pytest.param(tiny, 32, id="plain"),
        pytest.param(lambda: tiny("gemma2"), 32, id="capped"),
        pytest.param(lambda: tiny("cohere"), 32, id="scaled"),
        pytest.param(lambda: tiny("opt"), 16, id="narrower"),
        pytest.param(lambda: tiny(vocab_size=450), 32, id="padded"),
        pytest.param(quantized, VOCABULARY, id="quantized weights"),
        pytest.param(lambda: quantized(activation=torch.round), VOCABULARY, id="quantized activations"),
        pytest.param(masked, 400, id="no head"),
    ],
)
def test_kl_and_agreement_are_exact_either_way_round(make, stored_width, tmp_path):
    special, other = make(), tiny(seed=1)
    assert_compares_as_plainly(other, special, save_reference(special, tmp_path / "special"))
    assert np.load(tmp_path / "special/states.npy").shape == (PLAN.scored.sum(), stored_width)
    assert_compares_as_plainly(special, other, save_reference(other, tmp_path / "other"))


def test_ids_that_both_rule_out_add_nothing(tmp_path):
    assert_compares_as_plainly(masked(1), masked(), save_reference(masked(), tmp_path))


def test_an_id_that_only_the_candidate_rules_out_is_reported(tmp_path):
    with pytest.raises(UserError, match="KL divergence is not finite.*rules out"):
        run(masked(), reference=save_reference(tiny(vocab_size=400), tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_model_does_not_diverge_from_itself(dtype, tmp_path):
    model = tiny("gemma2").to(dtype)
    arrays = run(model, reference=save_reference(model, tmp_path)).arrays
    assert not arrays["kl"].any() and arrays["agree"].all()
    assert_array_equal(arrays["nll"], arrays["reference_nll"])
    assert np.load(tmp_path / "states.npy").itemsize == dtype.itemsize


def test_a_reference_for_other_windows_is_refused(tmp_path):
    with pytest.raises(UserError, match="other windows"):
        run(tiny(), plan=PLAN[::-1], reference=save_reference(tiny(), tmp_path))


def test_a_broken_reference_is_not_stored(tmp_path):
    model = tiny()
    model.model.embed_tokens.weight.data[int(IDS.values[190])] = torch.nan
    with pytest.raises(UserError, match="reference.*not finite in window"):
        save_reference(model, tmp_path)


def changed_model(change):
    model = tiny("gpt2")
    change(model)
    return model


def late_rounding(_, inputs, output):
    return torch.cat([output[:, :32], output[:, 32:].round()], 1)


@pytest.mark.parametrize("digest", [checksum, lambda model: fingerprint(model, 32)])
def test_a_digest_follows_weights_and_settings_but_not_the_mode(digest):
    same = [lambda model: None, lambda model: model.train(), lambda model: setattr(model.config, "name_or_path", "x")]
    changed = [
        lambda model: model.transformer.wpe.weight.data[60].add_(1e-3),
        lambda model: model.bfloat16(),
        lambda model: setattr(model.config, "sliding_window", 20),
        lambda model: setattr(model.transformer.ln_f, "eps", 0.1),
    ]
    assert len({digest(changed_model(change)) for change in same}) == 1
    assert len({digest(changed_model(change)) for change in same + changed}) == 1 + len(changed)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.transformer.ln_f.register_forward_hook(late_rounding),
        lambda model: model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs),
        lambda model: setattr(model.transformer.ln_f, "forward", torch.nn.LayerNorm(32).forward),
    ],
)
def test_a_model_with_a_hook_has_no_fingerprint_but_a_checksum_of_its_own(change):
    model = changed_model(change)
    assert fingerprint(model, 64) is None
    assert checksum(model) == checksum(model) != checksum(tiny("gpt2"))


def test_the_fingerprint_sees_a_class_that_acts_only_late_in_the_window(monkeypatch):
    model, forward = tiny("gpt2"), torch.nn.LayerNorm.forward
    before = fingerprint(model, 64)
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda self, x: late_rounding(self, x, forward(self, x)))
    assert fingerprint(model, 64) not in (before, None)


def late(function):
    return lambda *inputs, **options: tuple(x.round() if x.shape[2] > 32 else x for x in function(*inputs, **options))


def test_the_fingerprint_sees_a_replaced_function_and_state_that_act_only_late(monkeypatch):
    model, code = tiny(), sys.modules[type(tiny()).__module__]
    seen = [fingerprint(model, 64)]
    model.model.layers[0].self_attn.window = 40
    seen.append(fingerprint(model, 64))
    model.model.register_buffer("factors", torch.ones(64), persistent=False)
    seen.append(fingerprint(model, 64))
    monkeypatch.setattr(code, "apply_rotary_pos_emb", late(code.apply_rotary_pos_emb))
    assert len({*seen, fingerprint(model, 64)}) == 4 and not runs_only_library_code(model)


def test_the_fingerprint_sees_an_adapter_on_the_queries_turned_off_or_scaled():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    seen = [fingerprint(model, 32)]
    with model.disable_adapter():
        seen.append(fingerprint(model, 32))
    assert fingerprint(model, 32) == seen[0]
    model.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(0.5)
    assert len({*seen, fingerprint(model, 32)}) == 3


@pytest.mark.parametrize("family", FAMILIES)
def test_a_library_s_model_needs_only_a_short_probe_and_keeps_its_fingerprint_in_use(family):
    model = tiny(family)
    before = fingerprint(model, 32)
    run(model)
    assert runs_only_library_code(model) and fingerprint(model, 32) == before


def test_the_hooks_of_accelerate_and_transformers_leave_a_fingerprint(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = tiny()
    model(torch.tensor([[1, 2]]), output_hidden_states=True)
    assert fingerprint(model, 32) == fingerprint(tiny(), 32) is not None
    assert MemoryModel(torch.compile(tiny(), backend="eager"), 32).weights(None).key is not None
    assert fingerprint(accelerate.cpu_offload(model, torch.device("cpu")), 32) is not None


def test_a_model_quantized_by_quanto(tmp_path):
    quanto = pytest.importorskip("optimum.quanto")
    model = tiny()
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)
    assert not run(model).facts["fused"]
    assert_compares_as_plainly(model, tiny(), save_reference(tiny(), tmp_path / "original"))
    assert_compares_as_plainly(tiny(), model, save_reference(model, tmp_path / "quantized"))
    assert np.load(tmp_path / "quantized/states.npy").shape[1] == VOCABULARY
    assert fingerprint(model, 32) != fingerprint(tiny(), 32) and checksum(model) != checksum(tiny())
