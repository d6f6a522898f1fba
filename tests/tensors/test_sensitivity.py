"""Which tensors lose the quality: the estimate beside real swaps, for every form that a model comes in."""

import copy
import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM

import stages
from stages import UserError
from stages.reporting.sensitivity import sensitivity_tables, write_sensitivity
from stages.tensors import weights
from stages.util.gguf_file import Gguf
from tests.models.plain import own_kl
from tests.projects import ROOT, ran, run_here, write_tokenizer
from tests.scoring.ggufs import convert, write_llama
from tests.scoring.tiny import tiny
from tests.tensors.damage import DAMAGES, damaged
from tests.tensors.families import family

pytestmark = pytest.mark.usefixtures("work")


SETTINGS = {"dataset": {"path": "corpus"}, "seqlen": 32}


def sensitivity(model, reference="llama", **settings):
    return stages.sensitivity(model, "llama", reference=reference, **SETTINGS | settings)


def load(folder="llama"):
    return AutoModelForCausalLM.from_pretrained(folder)


def saved(model, folder):
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def by_name(frame, column="kl"):
    return frame.set_index("tensor")[column].sort_index()


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", pytest.param("mixtral", marks=pytest.mark.newest)])
def test_estimates_rank_tensors_as_swapping_each_in_does(kind, damage):
    sizes = {"vocab_size": 320, "initializer_range": 0.05, "intermediate_size": 64, "bos_token_id": 0}
    reference = tiny(kind, **sizes)
    model = damaged(copy.deepcopy(reference), damage)
    frame, swapped = sensitivity(model, reference), []
    for name in frame["tensor"]:
        one = copy.deepcopy(reference)
        one.get_parameter(name).data = model.get_parameter(name).data
        swapped.append(own_kl(one, reference))
    assert frame["kl"].rank().corr(pd.Series(swapped).rank()) >= 0.9
    assert_allclose(frame["kl_measured"][:5], swapped[:5], rtol=0.02)
    assert frame["kl_measured"][5:].isna().all() and frame["parameters"].sum() == sum(
        one.numel() for one in model.parameters() if one.ndim > 1
    )
    assert frame.attrs["kl_divergence"] == pytest.approx(own_kl(model, reference), rel=0.02)
    assert ((frame["kl_low"] <= frame["kl"]) & (frame["kl"] < frame["kl_high"])).all()


def test_a_checkpoint_a_module_and_a_gguf_file_give_the_same_estimates_under_their_own_names():
    model = convert("llama", "a.gguf", "Q4_0")
    in_memory, folder, packed = (sensitivity(one, limit=4) for one in (model, saved(model, "rounded"), "a.gguf"))
    assert_allclose([folder["kl"], packed["kl"]], [in_memory["kl"]] * 2, rtol=1e-4)
    assert set(folder["tensor"]) == {
        name for name, one in load_file("rounded/model.safetensors").items() if one.ndim > 1
    }
    assert set(packed["tensor"]) == {one.name for one in Gguf.at(Path("a.gguf")).tensors if len(one.shape) > 1}
    row = packed.set_index("tensor").loc["blk.1.ffn_down.weight"]
    assert (row["layer"], row["kind"], row["parameters"], row["bits"]) == (1, "ffn_down", 64 * 96, 4.5)
    assert row["kl_per_byte"] == pytest.approx(row["kl"] / (64 * 96 * 4.5 / 8))


@pytest.mark.newest
def test_the_reference_may_be_a_gguf_file():
    convert("llama", "F32.gguf"), convert("llama", "a.gguf", "Q4_0")
    assert_allclose(
        *(sensitivity("a.gguf", reference, limit=4)["kl"] for reference in ("F32.gguf", "llama")), rtol=1e-3
    )


def test_masks_and_adapters_are_read_as_they_act():
    peft, masked = pytest.importorskip("peft"), load()
    prune.l1_unstructured(masked.model.layers[1].mlp.up_proj, "weight", 0.5)
    frame = sensitivity(masked, limit=4)
    assert frame["tensor"][0] == "model.layers.1.mlp.up_proj.weight" and not frame["kl"][1:].any()
    lora = peft.LoraConfig(r=1, lora_alpha=1, lora_dropout=0.5, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load(), lora).train()
    assert_allclose(
        by_name(sensitivity(adapted, limit=4)), by_name(sensitivity(adapted.merge_and_unload(), limit=4)), rtol=1e-3
    )


@pytest.mark.runtimes
@pytest.mark.parametrize("scheme", ["W4A16", "W8A8"])
def test_a_folder_from_llm_compressor(scheme):
    from tests.models.test_runtimes import llm_compressor

    write_llama("llama", hidden_size=128, intermediate_size=128)
    llm_compressor(scheme)()
    write_tokenizer("quantized")
    if scheme == "W8A8":
        with pytest.raises(UserError, match="quantizes the activations"):
            sensitivity("quantized")
        return
    frame, whole = sensitivity("quantized"), stages.perplexity("quantized", reference="llama", **SETTINGS)
    assert frame.attrs["kl_divergence"] == pytest.approx(whole.kl_divergence, rel=0.01)
    assert frame["tensor"][0].endswith("weight_packed") and 4 < frame["bits"][0] < 5


def test_experts_have_rows_as_their_file_has_them_and_counts_of_their_tokens():
    reference = tiny("mixtral", vocab_size=320, intermediate_size=64, num_local_experts=16)
    folders = saved(damaged(copy.deepcopy(reference)), "rounded"), saved(reference, "original")
    with pytest.warns(stages.messages.DataWarning, match="No token reached .* of the 32 experts"):
        frame = sensitivity(*folders, seqlen=5, limit=1)
    assert set(frame["tensor"]) == {
        name for name, one in load_file("rounded/model.safetensors").items() if one.ndim > 1
    }
    experts = pd.read_csv(frame.attrs["folder"] / "experts.csv")
    assert experts.groupby("layer")["tokens"].sum().tolist() == [4 * 2] * 2
    for layer, expert, tokens in experts[["layer", "expert", "tokens"]].to_numpy():
        rows = frame[frame["tensor"].str.contains(rf"layers\.{layer}\..*experts\.{expert}\.")]
        assert rows["kl"].isna().tolist() == [tokens == 0] * 3


@pytest.mark.newest
def test_a_stack_of_experts_is_read_once_in_a_pass_and_not_once_for_each_expert(monkeypatch):
    reads = Counter()
    monkeypatch.setattr(weights, "read", lambda weight: reads.update([id(weight)] * (weight.ndim == 3)) or weight)
    reference = tiny("mixtral", vocab_size=320, intermediate_size=64, num_local_experts=8)
    sensitivity(damaged(copy.deepcopy(reference)), reference, limit=1)
    assert reads and max(reads.values()) <= 4  # for the check, the estimate, the whole model, and perhaps its own swap


def test_the_command_is_cached_and_writes_the_sums_and_the_heat_map(capsys):
    convert("llama", "a.gguf", "Q4_0")
    words = ["a.gguf", "reference=llama", "dataset.path=corpus", "seqlen=32", "protocol=sliding", "budget=100"]
    folder = run_here("sensitivity", *words)
    assert run_here("sensitivity", *words) == folder
    said = capsys.readouterr().err
    assert ran(said).count("sensitivity") == 1 and said.count("the measured KL divergence is") == 2
    tensors, layers, kinds = (pd.read_csv(folder / f"{name}.csv") for name in ("tensors", "layers", "kinds"))
    assert_allclose(layers.set_index("layer")["kl"].sort_index(), tensors.groupby("layer")["kl"].sum())
    assert kinds["kl"].sum() == pytest.approx(tensors["kl"].sum())
    assert (folder / "heat_map.png").read_bytes().startswith(b"\x89PNG")
    convert("llama", "a.gguf", "Q8_0")
    assert pd.read_csv(run_here("sensitivity", *words) / "tensors.csv")["kl"].sum() < tensors["kl"].sum() / 20


def test_the_caller_s_models_are_left_as_they_were():
    reference = tiny("mixtral", vocab_size=320, intermediate_size=64).train()
    model, before = damaged(copy.deepcopy(reference)), copy.deepcopy(reference)
    with torch.no_grad():
        sensitivity(model, reference, limit=2)
    assert reference.training and vars(reference.config) == vars(before.config)
    assert not any(layer._forward_hooks for layer in reference.modules())
    for weight, expected in zip(reference.parameters(), before.parameters(), strict=True):
        assert weight.requires_grad and weight.grad is None and torch.equal(weight, expected)


@pytest.mark.newest
@pytest.mark.filterwarnings(
    "ignore:The estimate is off", "ignore:These tensors have no estimate", "ignore:Norms or bias"
)
@pytest.mark.parametrize("name", ["llama4_text", "mamba", "gpt_oss", "jetmoe", "deepseek_v32"])
def test_matrices_that_are_used_in_unusual_ways_are_estimated_and_swapped(name):
    reference = family(name, initializer_range=0.1)
    model = damaged(copy.deepcopy(reference), bits=5)
    frame = sensitivity(model, reference, limit=4)
    whole = stages.perplexity(model, "llama", reference=reference, limit=4, **SETTINGS)
    assert frame.attrs["kl_divergence"] == pytest.approx(whole.kl_divergence, rel=0.01)
    assert all("indexer" in tensor for tensor in frame["tensor"][~(frame["kl"] > 0)])
    if name != "mamba":
        assert set(pd.DataFrame(frame.attrs["experts"]).groupby(["layer", "block"])["tokens"].sum()) == {4 * 31 * 2}


def test_norms_that_differ_too_are_named_and_count_in_the_whole():
    model = damaged(load(), bits=7)
    model.model.norm.weight.data *= 1.2
    convert(saved(model, "edited"), "edited.gguf")
    expected = stages.perplexity(model, "llama", reference="llama", limit=4, **SETTINGS).kl_divergence
    for one in (model, "edited.gguf"):
        with pytest.warns(stages.messages.DataWarning, match="Norms or biases differ .*: model.norm.weight. "):
            found = sensitivity(one, limit=4).attrs
        assert found["kl_divergence"] == pytest.approx(expected, rel=1e-3) and found["kl_sum"] < expected / 2


@pytest.mark.newest
def test_batches_layers_and_a_model_on_disk_change_no_number(tmp_path):
    saved(damaged(load()), "rounded")
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "offload"}
    expected, *others = (
        sensitivity(model, limit=6, force=True, **settings)
        for model, settings in (
            ("rounded", {"batch_size": 1}),
            ("rounded", {}),
            ("rounded", {"max_memory": "300kB"}),
            (AutoModelForCausalLM.from_pretrained("rounded", **options), {}),
        )
    )
    for found, column in itertools.product(others, ("kl", "kl_high", "kl_measured")):
        assert_allclose(by_name(found, column), by_name(expected, column), rtol=1e-3)


@torch.no_grad()
def folded(low, high):
    """As AWQ leaves a model: a norm is divided by the scales that multiply the next matrices."""
    model, scales = load(), torch.linspace(low, high, 64)
    model.model.layers[0].post_attention_layernorm.weight.div_(scales)
    for layer in (model.model.layers[0].mlp.gate_proj, model.model.layers[0].mlp.up_proj):
        layer.weight.mul_(scales)
    return model


def with_a_new_bias():
    model = damaged(load())
    model.model.layers[0].mlp.up_proj.bias = torch.nn.Parameter(torch.ones(96))
    return model


@torch.no_grad()
def rotated():
    model, rotation = load(), torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))[0]
    model.model.layers[0].mlp.up_proj.weight.copy_(model.model.layers[0].mlp.up_proj.weight @ rotation)
    return model


@torch.no_grad()
def rescaled():
    model, scales = load(), torch.linspace(0.6, 1.6, 96)
    model.model.layers[0].mlp.up_proj.weight.div_(scales[:, None])
    model.model.layers[0].mlp.down_proj.weight.mul_(scales)
    return damaged(model)


def narrowed():
    model = load()
    model.model.layers[0].mlp.gate_proj.weight = torch.nn.Parameter(model.model.layers[0].mlp.gate_proj.weight[:64])
    return model


def with_quantized_activations():
    model = damaged(load())
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, xs: (xs[0] * 32).round() / 32)
    return model


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (rotated, {}, "up_proj.weight is unlike the reference's: it is rotated"),
        (rescaled, {}, "rescaled rows or columns"),
        (lambda: folded(0.3, 1), {}, "rescaled rows or columns"),
        (lambda: folded(0.85, 1), {"limit": 2}, "Other weights make up for its change"),
        (with_a_new_bias, {}, "up_proj has a bias that it lacks in the reference"),
        (with_quantized_activations, {}, "quantizes the activations of model.layers.0.mlp.up_proj"),
        (narrowed, {}, r"is \[64, 64\] here and \[96, 64\]"),
        (lambda: write_llama("deep", num_hidden_layers=3), {}, "has layers that its reference lacks"),
        (lambda: write_llama("shallow", num_hidden_layers=1), {}, "has no layer model.layers.1"),
        (load, {}, "the very matrices of its reference"),
        (lambda: np.zeros, {}, "cannot be read"),
        (rescaled, {"reference": None}, "Name that with reference="),
        (rescaled, {"logits": "model"}, "would ignore logits"),
        (rescaled, {"name": "mine"}, "would ignore name"),
    ],
)
def test_a_difference_that_means_nothing_is_refused(model, settings, message):
    with pytest.raises(UserError, match=message):
        sensitivity(model(), **settings)


@pytest.mark.parametrize(("damage", "options"), [("rounding", {"bits": 2}), ("pruning", {"share": 0.9})])
def test_heavy_damage_is_not_taken_for_a_rotation_or_a_rescaling(damage, options):
    assert (sensitivity(damaged(load(), damage, **options), limit=1)["kl"] > 0).all()


@pytest.mark.newest
def test_a_rounded_gate_of_one_row_is_not_taken_for_a_rescaling():
    sizes = {"intermediate_size": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 2}
    reference = tiny("qwen2_moe", vocab_size=320, eos_token_id=0, **sizes, **counts)
    found = sensitivity(damaged(copy.deepcopy(reference), bits=3), reference, limit=2)
    assert by_name(found)["model.layers.0.mlp.shared_expert_gate.weight"] > 0


@pytest.mark.slow
@pytest.mark.newest
def test_the_huge_activations_of_a_first_token_do_not_inflate_an_estimate():
    name = "HuggingFaceTB/SmolLM2-135M"
    reference, model = (AutoModelForCausalLM.from_pretrained(name).float() for _ in range(2))
    damaged(model.model.layers[28].mlp.down_proj, "pruning")
    text = {"path": ROOT / "tests/data/lighthouses.txt"}
    first = stages.sensitivity(model, name, text, reference=reference, seqlen=16, limit=4).iloc[0]
    assert 1 / 3 < first["kl"] / first["kl_measured"] < 3


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.filterwarnings("ignore:The reference ran in bfloat16", "ignore:The estimate is off")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_rounding_of_saturated_attention_does_not_inflate_an_estimate(attention):
    name, text = "EleutherAI/pythia-70m", {"path": ROOT / "tests/data/lighthouses.txt"}
    reference = AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention).bfloat16()
    model = copy.deepcopy(reference)
    damaged(model.gpt_neox.layers[2].mlp.dense_4h_to_h)
    half, full = (
        stages.sensitivity(model.to(dtype), name, text, reference=reference.to(dtype), seqlen=64, limit=2).kl[0]
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert 1 / 5 < half / full < 5  # attention in bfloat16 makes it over 1,000


@pytest.mark.filterwarnings("ignore:The reference ran in bfloat16")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "opt"])
def test_eager_attention_in_half_precision_gives_about_the_estimate_of_float32(kind):
    reference = tiny(kind, vocab_size=320, eos_token_id=0).bfloat16()
    reference.config._attn_implementation = "eager"
    model = damaged(copy.deepcopy(reference), bits=3)
    half = sensitivity(model, reference, limit=4).attrs["kl_sum"]
    assert half == pytest.approx(sensitivity(model.float(), reference.float(), limit=4).attrs["kl_sum"], rel=0.1)


@pytest.mark.filterwarnings("ignore:The reference ran in bfloat16")
def test_large_logits_are_not_rounded_in_half_precision():
    reference = tiny("phi", vocab_size=320, initializer_range=0.1).bfloat16()
    reference.lm_head.bias.data.fill_(256)  # which changes no probability, but leaves bfloat16 steps of 2
    model = copy.deepcopy(reference)
    damaged(model.model.layers[0].mlp.fc1, bits=3)
    found = sensitivity(model, reference)
    expected = sensitivity(model.float(), reference.float())
    assert found.attrs["kl_divergence"] == pytest.approx(expected.attrs["kl_divergence"], rel=0.1)
    assert found.kl[0] == pytest.approx(expected.kl[0], rel=0.1)


def test_a_model_in_half_precision_does_not_set_its_reference_s_dtype():
    frame = sensitivity(damaged(load()).bfloat16())
    assert frame.attrs["dtype"] == "float32"
    assert list(frame) == list(pd.read_csv(frame.attrs["folder"] / "tensors.csv"))


def test_a_model_that_was_left_out_is_named_in_the_refusal():
    with pytest.raises(SystemExit, match="does not match the reference .* in that of openai-community/gpt2"):
        run_here("sensitivity", "reference=llama", "dataset.path=corpus", "seqlen=32")


def test_an_estimate_that_is_far_off_is_named_and_a_missing_interval_is_left_out(tmp_path):
    def row(name, measured):
        estimate = {"kl": 0.5, "kl_low": None, "kl_high": None, "kl_measured": measured}
        return {"tensor": name, "layer": 0, "kind": "mlp", "parameters": 8, "bits": 4.0} | estimate

    tensors = [row("near", 0.4), row("large", 0.05), row("small", 2.0), row("unchecked", None)]
    found = {
        "tensors": tensors,
        "experts": [],
        "vectors": [],
        "dtype": "float32",
        "kl_divergence": 1.0,
        "tokens_scored": 3,
    }
    (note,) = write_sensitivity(found, tmp_path)["notes"]
    assert "a factor of 3 for large and small." in note
    assert "[, ]" not in sensitivity_tables(tmp_path)[0]
