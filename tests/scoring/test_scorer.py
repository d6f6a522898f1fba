import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from stages.messages import UserError
from stages.util.ragged import Ragged
from stages.windows.plan import Plan
from tests.scoring.tiny import FAMILIES, IDS, PLAN, VOCABULARY, Stub, how_it_ran, plain_logits, plain_nll, run, tiny

pytestmark = pytest.mark.usefixtures("small_blocks")
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_scores_as_its_own_loss(family):
    model = tiny(family)
    scores = run(model, accuracy=True)
    logits, targets = plain_logits(model)
    assert how_it_ran(scores) == ("float32", "cpu", True)
    assert scores.arrays["nll"].dtype == np.float32
    assert_allclose(scores.arrays["nll"], plain_nll(model), atol=3e-5)
    assert_array_equal(scores.arrays["correct"], logits.argmax(1) == targets)
    window = torch.from_numpy(IDS.values[:32].astype(np.int64))[None]
    own = model(window, labels=window).loss.item()
    assert run(model, plan=Plan.of([0], 32)).arrays["nll"].mean() == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize("batch_size", [1, 2, 7])
@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_batch_size_and_padding_change_nothing(family, batch_size, monkeypatch):
    monkeypatch.setattr("stages.scoring.logits_session.MAX_PART_TOKENS", 1000)
    model = tiny(family)
    assert_allclose(run(model, batch_size=batch_size).arrays["nll"], plain_nll(model), atol=3e-5)


def test_padding_does_not_switch_longrope(monkeypatch):
    monkeypatch.setattr("stages.scoring.logits_session.MAX_PART_TOKENS", 1000)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
    model = tiny("phi3", **FAMILIES["llama"], rope_parameters=rope, original_max_position_embeddings=20)
    assert_allclose(run(model).arrays["nll"], plain_nll(model), atol=3e-5)


@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=pytest.mark.newest), "bfloat16"])
def test_half_precision_has_float32_losses(dtype):
    model = tiny("gpt2").to(getattr(torch, dtype))
    scores = run(model, batch_size=1, logits="model")
    assert how_it_ran(scores) == (dtype, "cpu", True)
    assert np.abs(scores.arrays["nll"] - plain_nll(model)).mean() < 2e-4  # a loss in half precision is off by 1e-3


def test_a_cap_is_found_even_if_the_first_logits_are_far_below_it():
    model = tiny("gemma2", final_logit_softcapping=30.0, initializer_range=1e-3, tie_word_embeddings=False)
    late = int(IDS.values[180])

    def amplify(_, inputs, output):
        return output * torch.where(seen[-1] == late, 1e4, 1.0)[..., None]

    seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.model.norm.register_forward_hook(amplify)
    assert plain_nll(model).max() > 20
    assert_allclose(run(model).arrays["nll"], plain_nll(model), atol=1e-3)


def test_a_changed_head_is_used_as_it_is():
    model = tiny()
    model.lm_head.register_forward_hook(lambda _, inputs, output: output.abs())
    scores = run(model)
    assert not scores.facts["fused"]
    assert_allclose(scores.arrays["nll"], plain_nll(model), atol=3e-5)


@pytest.mark.parametrize(
    ("after", "fused"),
    [
        (lambda logits: logits, True),
        (lambda logits: (logits,), True),
        (lambda logits: {"logits": logits}, True),
        (lambda logits: logits.clamp(max=100), False),
        (lambda logits: logits.cumsum(1), False),
        (lambda logits: logits.index_fill(2, torch.tensor([0]), -torch.inf), False),
    ],
)
def test_any_module_from_ids_to_logits(after, fused):
    inner = tiny()
    model = Stub(lambda ids: after(inner(ids).logits))
    model.inner = inner
    scores = run(model)
    assert scores.facts["fused"] == fused
    assert_allclose(scores.arrays["nll"], plain_nll(inner if fused else model), atol=1e-4)


def test_a_linear_layer_that_is_not_the_head():
    embedding, inner = torch.nn.Embedding(VOCABULARY, 8).bfloat16(), torch.nn.Linear(8, 8).bfloat16()
    model = Stub(lambda ids: inner(embedding(ids)) @ embedding.weight.T)
    model.layers = torch.nn.ModuleList([embedding, inner])
    assert_allclose(run(model, batch_size=1).arrays["nll"], plain_nll(model), atol=1e-4)


def test_a_compiled_model_scores_the_same_and_still_works():
    inner = tiny("gpt2")
    graphs = []
    model = torch.compile(inner, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert_allclose(run(model).arrays["nll"], plain_nll(inner), atol=3e-5)
    assert not graphs


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_model_is_left_as_it_was(fails):
    model = tiny("gpt2").train()
    model.transformer.h[0].eval()
    expected = plain_nll(copy.deepcopy(model).eval())
    if fails:
        model.transformer.wpe.weight.data[20] = torch.nan

    def state():
        hooks = [
            (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        weights = [weight.numpy().tobytes() for weight in model.state_dict().values()]
        return hooks, weights, model.config.to_dict(), torch.get_rng_state().tolist(), torch.is_grad_enabled()

    before = state()
    if fails:
        with pytest.raises(UserError, match="not finite"):
            run(model)
    else:
        assert_allclose(run(model).arrays["nll"], expected, atol=3e-5)
    assert state() == before


def short_of_memory(model, tokens, sizes, message="CUDA out of memory"):
    def check(_, inputs):
        sizes.append(inputs[0].numel())
        if sizes[-1] > tokens and inputs[0].shape[1] > 8:  # the first passes, which find the head, are shorter
            raise RuntimeError(message)

    model.register_forward_pre_hook(check)
    return model


@pytest.mark.parametrize("message", ["CUDA out of memory", "Invalid buffer size: 9.00 GB"])
@pytest.mark.parametrize("batch_size", [None, 7])
def test_backs_off_when_memory_runs_out(batch_size, message, monkeypatch, capsys):
    monkeypatch.setattr("stages.scoring.logits_session.MAX_PART_TOKENS", 1000)
    sizes = []
    scores = run(short_of_memory(tiny(), 64, sizes, message), batch_size=batch_size)
    assert_allclose(scores.arrays["nll"], plain_nll(tiny()), atol=3e-5)
    assert [size for size in sizes if size > 64] == [7 * 31, 3 * 31]
    assert "Out of memory" in capsys.readouterr().err


def test_a_window_that_never_fits():
    with pytest.raises(UserError, match="single window of 32 tokens.*seqlen"):
        run(short_of_memory(tiny(), 30, []))


def test_other_failures_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="size"):
        run(Stub(lambda ids: torch.zeros(3, 8, VOCABULARY) + ids[..., None]))


def uniform(ids):
    return torch.zeros(*ids.shape, 16)


def test_a_uniform_model_scores_its_vocabulary_and_not_each_windows_first_token():
    scores = run(Stub(uniform), Ragged.of([[0] * 8]), Plan.of([0, 4], 4), vocab_size=16, accuracy=True)
    assert_allclose(np.exp(scores.arrays["nll"]), [16] * 6, rtol=1e-6)
    assert scores.arrays["correct"].all()  # as argmax does, a tie goes to the lowest id


def test_a_prefix_reaches_the_model_in_every_window_and_is_not_scored():
    model = Stub(lambda ids: uniform(ids).index_fill(2, torch.tensor([5]), 50) * (ids[:, :1, None] == 1))
    ids = Ragged.of([[1] + [5] * 11])
    first_only = run(model, ids, Plan.of([0, 4, 8], 4), vocab_size=16).arrays["nll"]
    assert_allclose(first_only, [0] * 3 + [np.log(16)] * 6, atol=1e-6)
    assert_allclose(run(model, ids, Plan.of([1, 4, 7], 3, 0, 1), vocab_size=16).arrays["nll"], [0] * 9, atol=1e-6)


def test_word_and_last_token_accuracy_can_be_told_apart():
    model = Stub(lambda ids: uniform(ids).index_fill(2, torch.tensor([7]), 1))
    scores = run(model, Ragged.of([[3, 4, 6, 7]]), Plan.of([0], 4, 2), vocab_size=16, accuracy=True)
    assert scores.arrays["correct"].tolist() == [False, True]


def test_an_overflow_names_its_window_and_advises_float32():
    table = torch.nn.Embedding.from_pretrained(torch.ones(16, 16).half())
    table.weight[9] = 60000
    model = Stub(lambda ids: table(ids) * 2)
    model.table = table
    with pytest.raises(UserError, match=r"window 2 .*float16.*dtype=float32"):
        run(model, Ragged.of([range(16)]), Plan.of([0, 4, 8, 12], 4), vocab_size=16)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (tiny, {"seqlen": 65}, "seqlen=65 .* context of 64"),
        (tiny, {"vocab_size": 400}, "tokenizer does not match"),
        (tiny, {"plan": PLAN[:0]}, "no token to score"),
        (tiny, {"plan": Plan.of([0], 4, 0, VOCABULARY)}, "tokenizer does not match"),
        (lambda: tiny(vocab_size=5000), {}, "tokenizer does not match"),
        (lambda: Stub(uniform), {}, "tokenizer does not match"),
        (lambda: tiny().model, {}, "does not map ids to logits"),
        (lambda: tiny("bert", **FAMILIES["gpt_neox"]), {}, "not a causal"),
        (dict, {}, "A model is a hub id"),
    ],
)
def test_mistakes_are_explained(model, options, message):
    with pytest.raises(UserError, match=message):
        run(model(), **options)


@pytest.mark.newest
def test_lengths_and_vocabularies_that_only_look_wrong():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
    for model, options in [
        (tiny("mamba"), {"seqlen": 10**6}),
        (tiny("qwen2", rope_parameters=rope), {"seqlen": 256}),
        (tiny(), {"vocab_size": VOCABULARY + 1}),
        (tiny(vocab_size=512), {}),
    ]:
        assert_allclose(run(model, **options).arrays["nll"], plain_nll(model), atol=3e-5)


def test_scoring_needs_only_torch_transformers_and_numpy(tmp_path):
    tiny().save_pretrained(tmp_path)
    script = f"""
import sys
for name in "accelerate datasets dvc gigatoken hydra matplotlib omegaconf pandas pyarrow ray scipy sklearn".split():
    sys.modules[name] = None
from pathlib import Path
from tests.scoring.tiny import checkpoint, run
print(run(checkpoint(Path({str(tmp_path)!r}))).arrays["nll"].mean())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(plain_nll(tiny()).mean(), abs=1e-4)
