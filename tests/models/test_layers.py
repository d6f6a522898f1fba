"""Checkpoints that are larger than `max_memory`, and so run layer by layer."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

from stages import UserError
from stages.config.schema import bytes_in
from stages.models.pytorch import deferred, layers
from stages.util.executor import Executor
from tests.models.plain import evaluate
from tests.projects import edit_json, write_tokenizer
from tests.scoring.ggufs import write_llama
from tests.scoring.tiny import FAMILIES, checkpoint, plain_nll, run, save_reference, tiny

pytestmark = pytest.mark.newest
SMALL_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
OTHERS = {
    "qwen3_moe": SMALL_HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "granitemoe": SMALL_HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": SMALL_HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "gemma3_text": SMALL_HEADS | {"sliding_window": 8},
    "recurrent_gemma": SMALL_HEADS | {"lru_width": 32},
}


def saved(model, folder="large", **options):
    model.save_pretrained(folder, **options)
    return checkpoint(Path(folder).absolute())


def most_of(model):
    return sum(weight.nbytes for weight in model.parameters()) * 3 // 5


@pytest.fixture
def reads(monkeypatch):
    """How often each layer's weights were read."""
    counts, read = Counter(), layers._read
    monkeypatch.setattr(layers, "_read", lambda slots: counts.update([id(slots[0][0])]) or read(slots))
    return counts


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_every_family_gives_the_resident_model_s_losses_and_facts(family, reads, monkeypatch):
    monkeypatch.setattr(deferred, "BLOCK", 2000)
    model = tiny(family, num_hidden_layers=6, **OTHERS.get(family, {}))
    large = saved(model, max_shard_size="30KB")
    layered, resident = run(large, max_memory=most_of(model), batch_size=2), run(large, batch_size=2)
    assert len(reads) == 6 and layered.facts == resident.facts
    assert_allclose(layered.arrays["nll"], resident.arrays["nll"], atol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tied", [True, False])
def test_it_serves_as_the_reference_too(dtype, tied, tmp_path):
    model = tiny(num_hidden_layers=6, tie_word_embeddings=tied).bfloat16()
    large, other = saved(model), tiny(seed=1)
    folders = [
        save_reference(large, tmp_path / str(limit), max_memory=limit, dtype=dtype) for limit in (None, most_of(model))
    ]
    resident, layered = (run(other, reference=folder).arrays["kl"] for folder in folders)
    assert_allclose(layered, resident, atol=1e-5 if dtype == "float32" else 0.05)


def test_each_layer_is_read_once_for_all_windows_that_fit_and_two_are_in_memory_at_most(reads, monkeypatch):
    model = tiny(num_hidden_layers=24, intermediate_size=128)
    held, load = [], layers.Layers.load

    def watched(self, index):
        load(self, index)
        held.append(sum(not layers._slots(layer) for layer in self.stack) + len(self._ahead))

    monkeypatch.setattr(layers.Layers, "load", watched)
    assert_allclose(
        run(saved(model), max_memory=most_of(model), batch_size=1).arrays["nll"], plain_nll(model), atol=2e-5
    )
    assert set(reads.values()) == {2}  # once for the trial that finds the head
    assert max(held) == 2


def test_a_killed_run_resumes(tmp_path, monkeypatch, capsys):
    model = tiny(num_hidden_layers=6)
    large, executor, passes, one_pass = (
        saved(model),
        Executor(checkpoints=tmp_path),
        [],
        layers.LayeredSession.run_together,
    )
    monkeypatch.setattr(layers, "MAX_CPU_PASS", 32)

    def dying(self, inputs):
        passes.append(inputs)
        if len(passes) == 3:
            raise KeyboardInterrupt
        return one_pass(self, inputs)

    monkeypatch.setattr(layers.LayeredSession, "run_together", dying)
    with pytest.raises(KeyboardInterrupt):
        run(large, executor=executor, max_memory=most_of(model))
    assert_allclose(run(large, executor=executor, max_memory=most_of(model)).arrays["nll"], plain_nll(model), atol=2e-5)
    assert "Resuming: 2 of" in capsys.readouterr().err


def test_it_needs_no_setting_and_changes_no_cache_key(reads, monkeypatch, capsys):
    write_llama("deep", num_hidden_layers=8)
    with monkeypatch.context() as patch:
        patch.setattr("stages.models.budget.available_memory", lambda: 600_000)
        layered = evaluate("deep", reference="llama")
    assert len(reads) >= 8 and capsys.readouterr().err.count("runs layer by layer") == 1
    assert evaluate("deep", reference="llama", max_memory="1GB").id == layered.id
    assert evaluate("deep", reference="llama", force=True).metrics == pytest.approx(layered.metrics, rel=1e-5)


def test_an_adapter_runs_on_a_large_base():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    base = AutoModelForCausalLM.from_pretrained(write_llama("deep", num_hidden_layers=8))
    peft.get_peft_model(base, lora).save_pretrained("adapter")
    layered = evaluate("adapter", max_memory="500kB").nll.copy()
    assert_allclose(layered, evaluate("adapter", force=True).nll, atol=2e-5)


def test_layers_that_share_state_between_batches_are_refused(monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    model, shared, forward = tiny(num_hidden_layers=6), {}, LlamaMLP.forward

    def leaking(self, states):
        before, shared["last"] = shared.get("last", 0), states.abs().max()
        return forward(self, states) + before

    large = saved(model)
    monkeypatch.setattr(LlamaMLP, "forward", leaking)
    monkeypatch.setattr("stages.models.pytorch.network._check_causal", lambda *_: None)
    with pytest.raises(UserError, match="share state between batches"):
        run(large, max_memory=most_of(model))


def as_pickle():
    torch.save(AutoModelForCausalLM.from_pretrained("deep").state_dict(), "deep/pytorch_model.bin")
    Path("deep/model.safetensors").unlink()


def truncate():
    path = Path("deep/model.safetensors")
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "max_memory", "message"),
    [
        (as_pickle, "500kB", "not saved as safetensors cannot be read layer by layer"),
        (truncate, "500kB", "is truncated"),
        (lambda: edit_json("deep/config.json", quantization_config={"quant_method": "gptq"}), "500kB", "with gptq"),
        (lambda: edit_json("deep/config.json", num_hidden_layers=9), "500kB", "lacks 9 of the weights"),
        (lambda: None, "50kB", "One layer of the model takes"),
    ],
)
def test_one_that_cannot_be_read_so_is_refused_before_its_reference_runs(spoil, max_memory, message, monkeypatch):
    write_llama("deep", num_hidden_layers=8)
    spoil()
    monkeypatch.setattr("stages.scoring.scorer.write_reference", None)
    with pytest.raises(UserError, match=message):
        evaluate("deep", reference="llama", max_memory=max_memory)


@pytest.mark.runtimes
@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC", "W8A8"])
def test_a_folder_from_llm_compressor(scheme, reads):
    from tests.models.test_runtimes import llm_compressor

    shutil.rmtree("llama")
    write_llama("llama", num_hidden_layers=8, hidden_size=128, intermediate_size=128)
    llm_compressor(scheme)()
    write_tokenizer("quantized")
    layered = evaluate("quantized", max_memory="1.5MB")
    nll, metrics = layered.nll.copy(), layered.metrics
    resident = evaluate("quantized", force=True)
    assert len(reads) == 8 and np.abs(nll - resident.nll).mean() < 1e-3
    assert metrics == pytest.approx(resident.metrics, rel=1e-3)


def test_sizes_as_people_type_them():
    assert list(map(bytes_in, ["8GB", "8 gb", "8G", "8000MB", "8e9", "8000000000"])) == [8 * 10**9] * 6
    assert bytes_in("1.5GiB") == 3 * 2**29
    for size in ("8", "0GB", "-1GB", "lots", "8 GB of RAM", ""):
        with pytest.raises(UserError, match="with its unit"):
            bytes_in(size)
