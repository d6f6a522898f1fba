"""Each window's loss is what a new copy of the model gives for that window alone.

Most of these families went wrong only under transformers 4.57, so `make test-oldest` runs this file there too.
"""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from stages.scoring import head
from stages.windows.plan import Plan
from tests.scoring.tiny import FAMILIES, PLAN, checkpoint, plain_nll, run, tiny

DECODER = FAMILIES["llama"]


def alone(model, plan=PLAN):
    return np.concatenate([plain_nll(copy.deepcopy(model), plan[index : index + 1]) for index in range(len(plan))])


def assert_as_alone(model, folder, expected, plan=PLAN, **settings):
    model.save_pretrained(folder)
    for candidate in (model, checkpoint(folder)):
        assert_allclose(run(candidate, plan=plan, **settings).arrays["nll"], expected, atol=1e-4)


def test_layers_that_share_keys_and_values_do_so(tmp_path):
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 8, "laurel_rank": 4, "sliding_window": 8}
    sizes |= {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 4}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "activation_sparsity_pattern": [0.0] * 4}
    model = tiny("gemma3n_text", **DECODER, **sizes)
    assert_as_alone(model, tmp_path, alone(model))


def test_doge_runs_without_the_cache_that_breaks_it(tmp_path):
    model = tiny("doge", **DECODER, use_cache=False)
    expected = alone(model)
    model.config.use_cache = True
    assert_as_alone(model, tmp_path, expected)


def test_phi_3_s_short_windows_get_the_short_factors(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = tiny("phi3", **DECODER, rope_scaling=rope, original_max_position_embeddings=20)
    assert_as_alone(model, tmp_path, alone(model))


def test_gemma_2_s_attention_is_capped(tmp_path):
    model = tiny("gemma2", attn_logit_softcapping=0.05)
    expected = alone(model)
    assert np.abs(alone(tiny("gemma2", attn_logit_softcapping=None)) - expected).max() > 1e-3
    model.config._attn_implementation = "sdpa"
    assert_as_alone(model, tmp_path, expected)
    assert model.config._attn_implementation == "sdpa"


def test_recurrent_gemma_forgets_the_last_batch(tmp_path):
    model = tiny("recurrent_gemma", **DECODER, num_hidden_layers=3, lru_width=32, attention_window_size=64)
    plan = PLAN[PLAN.length > 2]  # its own forward pass takes a single token for a step of generation
    assert_as_alone(model, tmp_path, alone(model, plan), plan, batch_size=2)


@pytest.mark.parametrize("batch_size", [1, 5])
def test_dynamic_rope_follows_each_window_s_own_length(tmp_path, batch_size):
    pytest.importorskip("transformers", "4.40")  # before that, Llama's own causal mask is too small for these windows
    model = tiny(max_position_embeddings=16, rope_scaling={"type": "dynamic", "factor": 4.0})
    plan = Plan.of([0, 10, 70, 100, 150], [60, 40, 40, 17, 9])
    assert_as_alone(model, tmp_path, alone(model, plan), plan, seqlen=64, batch_size=batch_size)


def hooked_experts(seed, dtype, hook):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16, "hidden_size": 64}
    model = tiny("qwen3_moe", seed, **DECODER, **sizes).to(dtype)
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(hook)
    return model


def rounded(*dimensions):
    def hook(_, inputs):
        scale = inputs[0].abs().amax(dimensions, keepdim=True) / 127
        return (inputs[0] / scale).round() * scale

    return hook


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(3))
def test_a_hooked_mixture_of_experts_runs_in_batches_unless_a_scale_spans_them(seed, dtype):
    for hook, spans in ((lambda *_: None, False), (rounded(2), False), (rounded(0, 1, 2), True)):
        notes = run(hooked_experts(seed, dtype, hook)).facts["notes"]
        assert any("one window at a time" in note for note in notes) == spans


@pytest.mark.parametrize("block", [head.CPU_BLOCK, head.GPU_BLOCK])
@pytest.mark.parametrize("rows", [1, 60])
def test_the_widened_copy_of_a_large_head_is_bounded(block, rows, monkeypatch):
    widened, product = [], head.float32_product

    def watched(left, right):
        widened.append(4 * right.numel())
        return product(left, right)

    monkeypatch.setattr(head, "CPU_BLOCK", block)
    monkeypatch.setattr(head, "GPU_BLOCK", block)
    monkeypatch.setattr(head, "float32_product", watched)
    with torch.device("meta"):
        large = head.Head(262_144, torch.empty(262_144, 3840, dtype=torch.bfloat16), exact=True)
        _, edges = next(head._tiles(states := torch.empty(rows, 3840), large))
        assert sum(block.shape[1] for block in large.blocks(states, edges)) == large.width
    assert max(widened) <= 4 * block[1] <= 2**30
