"""A long window in steps, where those take less memory than the whole window does."""

import pytest
from numpy.testing import assert_allclose

from stages.models.pytorch import steps
from tests.scoring.tiny import FAMILIES, plain_nll, run, tiny

pytestmark = pytest.mark.newest
SLIDING = FAMILIES["llama"] | {"sliding_window": 6, "head_dim": 8}


@pytest.mark.parametrize(
    ("family", "changes", "longest_input"),
    [
        ("gemma2", {}, 9),
        ("mistral", SLIDING, 9),
        ("gemma3_text", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}, 9),
        ("bloom", {"n_head": 4}, 9),
        ("mistral", SLIDING | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, 31),
        *((family, {}, 9) for family in FAMILIES if family not in ("gemma2", "mamba")),
        ("llama", {"num_hidden_layers": 16}, 31),  # its KV cache would be the larger
    ],
)
def test_steps_give_the_losses_of_the_whole_window(family, changes, longest_input, monkeypatch):
    monkeypatch.setattr(steps, "MAX_WHOLE", 9)
    monkeypatch.setattr(steps, "STEP", 9)
    monkeypatch.setattr("stages.models.pytorch.session.CPU_TOKENS", 9)
    model, lengths = tiny(family, **changes), []
    expected = plain_nll(model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    assert_allclose(run(model).arrays["nll"], expected, atol=1e-4)
    assert max(lengths) == longest_input
