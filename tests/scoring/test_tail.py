import pytest
import torch
from numpy.testing import assert_allclose

from stages.models.memory import MemoryModel
from stages.windows.plan import Plan
from tests.scoring.tiny import FAMILIES, job, plain_nll, run, tiny

SPARSE = Plan.of([0, 20, 60, 100], [9, 32, 31, 17], [8, 16, 29, 10], [-1, -1, 1, -1])


def tail_of(model):
    return MemoryModel(model).start(job(plan=SPARSE)).tail


@pytest.mark.parametrize("family", FAMILIES)
def test_leaving_out_unscored_positions_changes_no_loss(family):
    model = tiny(family)
    assert_allclose(run(model, plan=SPARSE).arrays["nll"], plain_nll(model, SPARSE), atol=3e-5)
    assert bool(tail_of(model)) == (family != "mamba" and model.config._attn_implementation == "sdpa")


def test_only_the_last_layers_feed_forward_is_spared():
    model = tiny()
    first, last = model.model.layers
    assert last.mlp in tail_of(model) and not {first.mlp, last.mlp.up_proj, last.self_attn.q_proj} & {*tail_of(model)}


class RunningSum(torch.nn.Module):
    def forward(self, states):
        return states + 0.01 * states.cumsum(1)


def test_nothing_is_spared_if_positions_mix_after_the_last_attention():
    model = tiny()
    model.model.norm = RunningSum()
    assert not tail_of(model)
    assert_allclose(run(model, plan=SPARSE).arrays["nll"], plain_nll(model, SPARSE), atol=1e-4)


def test_a_callers_hook_sees_every_position():
    model, shapes = tiny(), []
    model.model.layers[-1].mlp.up_proj.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    run(model, plan=SPARSE)
    assert shapes[-1] == (4, 31, 48)
