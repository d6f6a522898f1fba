"""A model goes where it fits, with its reference's head and a batch."""

from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

from stages import UserError
from stages.models.memory import MemoryModel
from tests.gpu.devices import SIMULATED_ONLY
from tests.scoring.tiny import checkpoint, job, plain_nll, run, save_reference, tiny

pytestmark = SIMULATED_ONLY
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 12, "initializer_range": 0.05}
LARGE_HEAD = WIDE | {"vocab_size": 6000, "hidden_size": 512, "num_hidden_layers": 3}


def size_of(model):
    return sum(weight.nbytes for weight in model.parameters())


def saved(model):
    model.save_pretrained("saved")
    return checkpoint(Path("saved").absolute())


def places(session):
    return sorted(map(str, session.devices))


@pytest.mark.parametrize("where", ["in memory", "on disk"])
@pytest.mark.parametrize("layers", [2, 12])
def test_a_mixture_of_experts_that_fills_four_fifths_of_the_card_runs(where, layers, free_memory, monkeypatch, capsys):
    monkeypatch.setattr("stages.models.pytorch.size.COUNTED_AT_ONCE", 2**14)  # as small beside this card
    model = tiny("mixtral", **WIDE | {"num_hidden_layers": layers, "num_local_experts": 8})
    model.model.layers[0].mlp.experts.down_proj.data[3] = 0
    expected, subject = run(model), saved(model)
    free_memory(size_of(model) / 0.8, 0)
    if where == "in memory":
        subject = MemoryModel(model.cuda())
        assert subject.digest(None)
    scores = run(subject)
    assert_allclose(scores.arrays["nll"], expected.arrays["nll"], atol=2e-4)
    assert scores.facts["sparsity"] == expected.facts["sparsity"] > 0 and scores.facts["device"] == "cuda"
    said = capsys.readouterr().err
    # Stacking one of two layers' experts takes more than the rest of the card.
    assert ("layer by layer" in said) == ((where, layers) == ("on disk", 2))


@pytest.mark.parametrize("where", ["in memory", "on disk", "by layer"])
def test_a_model_that_fits_only_without_its_reference_s_head(where, free_memory, tmp_path, capsys):
    model, settings = tiny(**LARGE_HEAD), {"vocab_size": 6000}
    settings["reference"] = save_reference(tiny(seed=1, **LARGE_HEAD), tmp_path / "reference", **settings)
    expected, subject = run(model, **settings).arrays, saved(model)
    head = model.lm_head.weight.nbytes
    free_memory(size_of(model) * 0.9 if where == "by layer" else size_of(model) + head * 0.9, 0)
    found = run(model.cuda() if where == "in memory" else subject, **settings).arrays
    for name in ("nll", "reference_nll", "kl"):
        assert_allclose(found[name], expected[name], atol=2e-4)
    said = capsys.readouterr().err
    assert "Out of memory" not in said and ("layer by layer" in said) == (where == "by layer")


def test_the_reference_s_head_decides_whether_a_second_gpu_is_needed(free_memory, tmp_path):
    model = tiny(**LARGE_HEAD)
    reference, subject = save_reference(model, tmp_path / "reference", vocab_size=6000), saved(model)
    free_memory(*[size_of(model) + model.lm_head.weight.nbytes * 0.9] * 2)
    assert places(subject.start(job(vocab_size=6000))) == ["cuda:0"]
    session = subject.start(job(vocab_size=6000, reference=reference))
    assert places(session) == ["cuda:0", "cuda:1"] and session.holds_reference_head


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_too_large_for_one_gpu_is_spread_over_two(tied, free_memory, tmp_path, capsys):
    model = tiny(**WIDE, tie_word_embeddings=tied)
    subject, reference = saved(model), save_reference(tiny(seed=1), tmp_path / "reference")
    expected = run(model, reference=reference)
    free_memory(*[size_of(model) * 0.8] * 2)
    scores = run(subject, reference=reference)
    for name in ("nll", "kl"):
        assert_allclose(scores.arrays[name], expected.arrays[name], atol=2e-4)
    assert scores.facts["parameters"] == model.num_parameters() and scores.facts["fused"]
    assert "runs on cuda:0, cuda:1" in capsys.readouterr().err
    assert min(map(torch.cuda.max_memory_allocated, (0, 1))) > size_of(model) / 4


@pytest.mark.parametrize(("share", "device"), [(0.8, "cuda:1"), (0.8, "cuda"), (0.4, None), (0.61, None)])
def test_it_runs_layer_by_layer_on_a_chosen_gpu_or_if_two_are_too_few(share, device, free_memory, capsys):
    """With 0.61 the bytes fit, but whole layers do not."""
    model = tiny(**WIDE)
    subject = saved(model)
    free_memory(*[size_of(model) * share] * 2)
    assert_allclose(run(subject, device=device).arrays["nll"], plain_nll(model), atol=2e-4)
    assert "layer by layer" in capsys.readouterr().err


@pytest.mark.parametrize("share", [2, 0.5])
def test_the_current_device_is_the_one_that_is_measured_and_loaded(share, free_memory):
    model = tiny(**WIDE)
    subject = saved(model)
    free_memory(0, size_of(model) * share)
    with torch.cuda.device(1):
        assert places(subject.start(job())) == ["cuda:1"]
        assert_allclose(run(subject).arrays["nll"], plain_nll(model), atol=2e-4)


def test_a_model_that_leaves_no_room_for_its_trial_is_refused(free_memory):
    model = tiny(**WIDE).cuda()
    free_memory(100, 0)
    with pytest.raises(UserError, match="Out of memory"):
        run(model)
