"""Windows that start alike share those tokens, and still get the losses that they get alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from stages.models.pytorch import prefixes
from stages.scoring.scorer import write_reference
from stages.util.executor import Executor
from stages.util.ragged import Ragged
from stages.windows.plan import Plan
from tests.scoring.tiny import FAMILIES, as_model, job, run, tiny

OTHERS = {
    "bloom": {"n_head": 4},
    "mpt": {"n_heads": 4, "max_seq_len": 64},
    "gpt_neo": {"num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]], "window_size": 24},
    "mistral": FAMILIES["llama"] | {"sliding_window": 24},
    "lfm2": FAMILIES["llama"] | {"layer_types": ["conv", "full_attention"]},
}


def questions():
    """Six questions of three choices, after the same shots."""
    rng = np.random.default_rng(0)
    shots, documents, contexts = rng.integers(3, 300, 6), [], []
    for size in (3, 9, 1, 12, 5, 4):
        context = np.append(shots, rng.integers(3, 300, size))
        documents += [np.append(context, rng.integers(3, 300, length)) for length in (1, 4, 2)]
        contexts += [len(context)] * 3
    ids = Ragged.of(documents, np.uint16)
    return ids, Plan.of(ids.offsets[:-1], ids.lengths, contexts, group=np.arange(18) // 3)


IDS, PLAN = questions()


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_every_family_gives_the_losses_of_single_windows(family, batch_size):
    model = tiny(family, **OTHERS.get(family, {}))
    shared, alone = run(model, IDS, PLAN, has_choices=True, batch_size=batch_size), run(model, IDS, PLAN, batch_size=1)
    assert_allclose(shared.arrays["nll"], alone.arrays["nll"], atol=1e-4)


@pytest.mark.newest
@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
@pytest.mark.parametrize(("family", "shares"), [("llama", True), ("gpt2", True), ("lfm2", False), ("mpt", False)])
def test_shared_tokens_are_computed_once_where_the_model_allows_it(family, shares, dtype, monkeypatch):
    sizes, batch = [], prefixes._batch
    monkeypatch.setattr(prefixes, "_batch", lambda *given: sizes.append((made := batch(*given)).inputs.size) or made)
    run(getattr(tiny(family, **OTHERS.get(family, {})), dtype)(), IDS, PLAN, has_choices=True)
    assert sizes[3:] == ([6 + 34 + 6 * 4] if shares else [])  # the first three are the trial's


def test_a_reference_may_share_while_the_model_does_not(tmp_path):
    for folder, has_choices in (("shared", True), ("alone", False)):
        write_reference(as_model(tiny()), job(IDS, PLAN, has_choices=has_choices), Executor(), tmp_path / folder)
    expected = run(tiny(seed=1), IDS, PLAN, reference=tmp_path / "alone").arrays
    for folder, has_choices in (("shared", False), ("alone", True)):
        found = run(tiny(seed=1), IDS, PLAN, reference=tmp_path / folder, has_choices=has_choices).arrays
        assert_allclose([found["kl"], found["reference_nll"]], [expected["kl"], expected["reference_nll"]], atol=1e-4)


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=12), st.integers(8, 20))
def test_each_token_of_a_tree_sees_exactly_its_window_s_past(windows, row_limit):
    ids, seen = Ragged.of(windows), []
    for batch in prefixes.tree_batches(ids.values, Plan.of(ids.offsets[:-1], ids.lengths), row_limit, 40, None):
        assert batch.inputs.shape[1] <= row_limit
        for (row, place), target in zip(
            np.transpose(divmod(batch.positions, batch.inputs.shape[1])), batch.targets, strict=True
        ):
            past = batch.may_attend[row, place]
            assert batch.position_ids[row, past].tolist() == list(range(past.sum()))
            seen.append([*batch.inputs[row, past], target])
    assert seen == [window[:end] for window in windows for end in range(2, len(window) + 1)]


@pytest.mark.newest
def test_a_model_that_goes_by_the_place_in_a_row_only_late_gets_its_own_losses(monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaAttention

    def scaled_late(self, hidden_states, *arguments, forward=LlamaAttention.forward, **options):
        scale = 1 + (torch.arange(hidden_states.shape[1]) >= 32)[:, None]
        return forward(self, hidden_states * scale, *arguments, **options)

    monkeypatch.setattr(LlamaAttention, "forward", scaled_late)
    shared, alone = run(tiny(), IDS, PLAN, has_choices=True), run(tiny(), IDS, PLAN, batch_size=1)
    assert_allclose(shared.arrays["nll"], alone.arrays["nll"], atol=1e-4)
