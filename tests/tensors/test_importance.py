"""The backward pass: its statistics beside plain hooks and real damage, and every way of running it."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from stages import UserError
from stages.models.pytorch import layers
from stages.tensors.backward import BackwardSession
from stages.tensors.importance import ImportanceSession, measure_importance
from stages.util.executor import Executor
from stages.util.ragged import Ragged
from stages.windows.plan import Plan
from tests.scoring.tiny import as_model, checkpoint, job, tiny
from tests.tensors.families import family

LENGTHS = np.array([33] * 40 + [20, 9, 9])
IDS = Ragged.of(np.random.default_rng(0).integers(3, 300, length) for length in LENGTHS)
PLAN = Plan.of(IDS.offsets[:-1], LENGTHS)
TOKENS = int(PLAN.scored.sum())


def measured(model, executor=None, plan=PLAN, **settings):
    return measure_importance(as_model(model), job(IDS, plan, **settings), executor or Executor())[0]


def assert_same(found, expected, rtol=1e-3):
    assert found.matrices.keys() == expected.matrices.keys()
    for path, matrix in expected.matrices.items():
        for name in ("rows", "columns", "plain", "tokens"):
            values = getattr(matrix, name)
            assert_allclose(getattr(found.matrices[path], name), values, rtol, 1e-5 * values.max(), err_msg=path)


@torch.no_grad()
def log_probabilities(model):
    return torch.cat([model(torch.from_numpy(IDS[row][None, :-1])).logits[0] for row in range(len(IDS))]).log_softmax(1)


def test_the_plain_statistic_is_each_layer_s_squared_inputs():
    model, expected = tiny(), {}
    found = measured(model)
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            expected[f"{path}.weight"] = inputs = []
            layer.register_forward_pre_hook(lambda _, values, inputs=inputs: inputs.append(values[0][0]))
    log_probabilities(model)
    assert found.matrices.keys() == {*expected, "model.embed_tokens.weight"}
    for path, inputs in expected.items():
        assert_allclose(found.matrices[path].plain[0], torch.cat(inputs).square().sum(0), rtol=1e-4)
        assert found.matrices[path].tokens.tolist() == [TOKENS] == [found.samples["tokens"]]


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "gemma2", "granite", pytest.param("mamba", marks=pytest.mark.newest)]
)
def test_rows_and_columns_give_the_kl_divergence_of_an_error(name):
    """Gemma 2 caps its logits, Granite scales them, GPT-2 transposes its matrices, and Mamba multiplies on the left."""
    model = family(name, num_hidden_layers=1, tie_word_embeddings=False)
    found, before, ratios = measured(model), log_probabilities(model), []
    generator = torch.Generator().manual_seed(0)
    for path, matrix in found.matrices.items():
        damaged = copy.deepcopy(model)
        weight = damaged.get_parameter(path).data
        error = torch.randn(weight.shape, generator=generator) * weight.std() * 0.03
        weight += error
        kl = ((before - log_probabilities(damaged).double()) * before.exp()).sum().item() / TOKENS
        squares = (error.T if matrix.is_transposed else error).square().numpy()
        if kl > 1e-6:
            ratios.append(matrix.rows[0] @ squares @ matrix.columns[0] / matrix.columns.sum() / 2 / TOKENS / kl)
    assert len(ratios) >= 4 and 0.8 < np.median(ratios) < 1.25 and min(ratios) > 0.3 and max(ratios) < 2
    assert name != "mamba" or found.matrices["backbone.layers.0.mixer.dt_proj.weight"].rows.all()


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_batches_parts_and_running_each_layer_twice_change_nothing(name, monkeypatch):
    model = family(name)
    expected = measured(model)
    monkeypatch.setattr("stages.scoring.logits_session.MAX_PART_TOKENS", 900)
    assert_same(measured(model, batch_size=3), expected)
    monkeypatch.setattr("stages.tensors.backward.usable_bytes", lambda device: 0)
    assert_same(measured(model), expected)
    assert not any("forward" in vars(layer) for layer in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.mark.newest
@pytest.mark.parametrize("name", ["llama", "gpt2", "granitemoe"])
def test_layer_by_layer_gives_the_same_and_reads_each_layer_twice(name, tmp_path, monkeypatch):
    model, reads, read = family(name, num_hidden_layers=12), [], layers._read
    model.save_pretrained(tmp_path)
    quarter, plan = sum(weight.nbytes for weight in model.parameters()) // 4, PLAN[-5:]
    expected = measured(checkpoint(tmp_path), plan=plan)
    assert_same(measured(checkpoint(tmp_path), plan=plan, max_memory=quarter), expected)
    monkeypatch.setattr(layers.LayeredSession, "pass_tokens", lambda *_, **__: 2**14)
    session = ImportanceSession(checkpoint(tmp_path), job(IDS, plan, max_memory=quarter, batch_size=1))
    monkeypatch.setattr(layers, "_read", lambda slots: reads.append(1) or read(slots))
    session.score(np.arange(len(plan)))
    assert len(reads) == 2 * 12


def test_a_killed_pass_resumes_from_its_finished_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("stages.scoring.logits_session.MAX_PART_TOKENS", 900)
    model, calls, totals = tiny(), [], ImportanceSession.totals
    expected = measured(model)

    def interrupted(session, windows):
        calls.append(len(windows))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return totals(session, windows)

    monkeypatch.setattr(ImportanceSession, "totals", interrupted)
    with pytest.raises(KeyboardInterrupt):
        measured(model, Executor(checkpoints=tmp_path))
    assert_same(measured(model, Executor(checkpoints=tmp_path)), expected, rtol=0)
    assert sum(calls) == len(PLAN) + calls[2]


def test_running_out_of_memory_halves_the_batch_and_counts_no_token_twice(monkeypatch):
    model, gradient = tiny(), BackwardSession._gradient
    expected = measured(model)

    def limited(session, watcher, states, batch):
        found = gradient(session, watcher, states, batch)
        if len(batch.windows) > limit:
            raise MemoryError
        return found

    monkeypatch.setattr(BackwardSession, "_gradient", limited)
    limit = 4
    assert_same(measured(model), expected)
    limit = 0
    with pytest.raises(UserError, match="Out of memory in the backward pass of one window"):
        measured(model)


@pytest.mark.slow
def test_ray_gives_the_same(tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    tiny().save_pretrained(tmp_path)
    try:
        found = measured(checkpoint(tmp_path), Executor("ray", workers=1), device="cpu")
    finally:
        ray.shutdown()
    assert_same(found, measured(checkpoint(tmp_path), device="cpu"))


@pytest.mark.parametrize(
    "name", ["mixtral", *(pytest.param(one, marks=pytest.mark.newest) for one in ("llama4_text", "gpt_oss", "jetmoe"))]
)
def test_each_expert_has_its_own_rows_and_its_true_count(name):
    found = measured(family(name))
    stacks = [matrix for matrix in found.matrices.values() if matrix.is_stack]
    assert len(stacks) >= 4 and all(matrix.rows.shape[0] == 4 and matrix.rows.any(1).all() for matrix in stacks)
    assert {int(matrix.tokens.sum()) for matrix in stacks} == {2 * TOKENS}
    assert len(found.experts) == 2 * 4 * (2 if name == "jetmoe" else 1)
