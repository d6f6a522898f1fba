import shutil
import sys
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from tests.corpus.hub import Hub
from tests.models.plain import evaluate, own_kl, own_nll
from tests.projects import contents
from tests.scoring.ggufs import write_llama

peft = pytest.importorskip("peft")
LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
KINDS = {
    "lora": lambda: peft.LoraConfig(**LORA),
    "dora": lambda: peft.LoraConfig(**LORA, use_dora=True),
    "on the head": lambda: peft.LoraConfig(**LORA | {"target_modules": ["lm_head"]}),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
}


def write_adapter(kind="lora", base="llama"):
    torch.manual_seed(0)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), KINDS[kind]())
    model.save_pretrained("adapter")
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_scores_as_it_does_in_memory(kind):
    write_llama(Path("llama"), tie_word_embeddings=False)
    model = write_adapter(kind)
    result = evaluate("adapter", reference="llama")
    assert_allclose(result.nll, own_nll(model), atol=1e-4)
    assert_allclose(evaluate(model).nll, result.nll, atol=1e-4)
    assert result.kl_divergence == pytest.approx(own_kl(model, AutoModelForCausalLM.from_pretrained("llama")), 1e-3)
    assert result.kl_divergence > 1e-3
    assert result.size_bytes == evaluate(model).size_bytes == 4 * sum(weight.numel() for weight in model.parameters())
    assert evaluate("adapter", seqlen=None).settings["seqlen"] == (60 if kind in ("prompt", "prefix") else 64)


def test_an_adapter_is_scored_again_when_its_base_changes():
    write_adapter()
    before = evaluate("adapter")
    write_llama(Path("llama"), seed=1)
    after = evaluate("adapter")
    expected = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("llama"), "adapter")
    assert_allclose(after.nll, own_nll(expected), atol=1e-4)
    assert after.settings["weights"] != before.settings["weights"]


def test_an_adapter_with_added_tokens_brings_its_tokenizer_and_embeddings():
    tokenizer, base = AutoTokenizer.from_pretrained("llama"), AutoModelForCausalLM.from_pretrained("llama")
    tokenizer.add_tokens(["<new>"])
    base.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(base, KINDS["lora"]())
    model.save_pretrained("adapter", save_embedding_layers=True)
    tokenizer.save_pretrained("adapter")
    result = evaluate("adapter")
    assert_allclose(result.nll, own_nll(model), atol=1e-4)
    assert result.settings["tokenizer"] != evaluate("llama").settings["tokenizer"]


def test_an_adapter_on_the_hub_with_its_base_s_config_beside_it(tmp_path, monkeypatch):
    with Hub() as hub:
        hub.use(monkeypatch, tmp_path / "hub")
        hub.add("team/base", {str(path): data for path, data in contents(Path("llama")).items()})
        model = write_adapter(base="team/base")
        shutil.copy("llama/config.json", "adapter")
        hub.add("team/adapter", {str(path): data for path, data in contents(Path("adapter")).items()})
        assert_allclose(evaluate("team/adapter").nll, own_nll(model), atol=1e-4)


def test_an_adapter_that_does_not_fit_its_base_is_refused(monkeypatch):
    write_adapter()
    path = "adapter/adapter_model.safetensors"
    weights = load_file(path)
    first = sorted(weights)[0]
    save_file(weights | {first.replace("layers.0", "layers.7"): weights[first].clone()}, path)
    with pytest.raises(stages.UserError, match="unused, such as .*layers.7"):
        evaluate("adapter")
    save_file({name: weight for name, weight in weights.items() if name != first}, path)
    with pytest.raises(stages.UserError, match="lacks 1 of its weights"):
        evaluate("adapter")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(stages.UserError, match="`adapters` extra"):
        evaluate("adapter")
    shutil.move("llama", "moved")
    with Hub() as hub, pytest.raises(stages.UserError, match="Cannot find the base.*llama does not exist"):
        hub.use(monkeypatch, Path("hub").absolute())
        evaluate("adapter")


def test_an_adapter_for_mlx_is_named_as_one():
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text('{"model": "llama", "fine_tune_type": "lora", "lora_parameters": {}}')
    with pytest.raises(ValueError, match="adapter for MLX.*mlx_lm.fuse"):
        evaluate("lora")
