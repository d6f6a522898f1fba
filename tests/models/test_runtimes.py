"""Real quantizers, ONNX Runtime and mistral-common: `make test-runtimes`."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from stages.export.samples import to_dataset
from tests.models.plain import evaluate, own_kl, own_nll
from tests.projects import ROOT, command, contents, folder_of
from tests.scoring.ggufs import write_llama

pytestmark = [pytest.mark.runtimes, pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]


def samples():
    return stages.calibration({"path": "corpus"}, "llama", 8, 32)


def llm_compressor(scheme, modifier="QuantizationModifier", ignore=("lm_head",)):
    def write():
        from llmcompressor import oneshot
        from llmcompressor.modifiers import quantization

        model = AutoModelForCausalLM.from_pretrained("llama")
        recipe = getattr(quantization, modifier)(targets="Linear", scheme=scheme, ignore=list(ignore))
        oneshot(model=model, recipe=recipe, dataset=to_dataset(samples()), num_calibration_samples=8)
        model.save_pretrained("quantized", save_compressed=True)

    return write


def on_loading(make_config):
    def write():
        model = AutoModelForCausalLM.from_pretrained("llama", quantization_config=make_config(), device_map="cpu")
        model.save_pretrained("quantized")

    return write


def torchao(name):
    def make_config():
        from torchao import quantization

        return transformers.TorchAoConfig(getattr(quantization, name)())

    return on_loading(make_config)


def gptqmodel():
    with patch("os.cpu_count", return_value=8):  # on two cores it cannot start its pools of threads
        from gptqmodel import GPTQModel, QuantizeConfig

        model = GPTQModel.load("llama", QuantizeConfig(bits=4, group_size=32))
        model.quantize(list(to_dataset(samples())))
        model.save("quantized")


def awq_format():
    """GPTQModel finds AWQ's scales only on a GPU, so auto-round writes that format."""
    from auto_round import AutoRound

    calibration = {"dataset": [row[None] for row in samples()], "nsamples": 8, "seqlen": 32}
    AutoRound("llama", scheme="W4A16", iters=2, group_size=32, **calibration).quantize_and_save(
        "awq", format="auto_awq"
    )
    shutil.move(next(Path("awq").rglob("config.json")).parent, "quantized")
    assert json.loads(Path("quantized/config.json").read_text())["quantization_config"]["quant_method"] == "awq"


QUANTIZERS = {
    "W4A16": llm_compressor("W4A16", "GPTQModifier"),
    "W8A16 with the head": llm_compressor("W8A16", ignore=()),
    "FP8": llm_compressor("FP8"),
    "FP8 dynamic": llm_compressor("FP8_DYNAMIC"),
    "NF4": on_loading(lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")),
    "LLM.int8": on_loading(lambda: transformers.BitsAndBytesConfig(load_in_8bit=True)),
    "torchao weights": torchao("Int8WeightOnlyConfig"),
    "torchao activations": torchao("Int8DynamicActivationInt8WeightConfig"),
    "GPTQ": gptqmodel,
    "AWQ": awq_format,
}


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_quantizer_s_folder_scores_as_its_own_forward_pass(quantizer):
    write_llama(Path("llama"), hidden_size=128, intermediate_size=256, tie_word_embeddings=False, initializer_range=0.1)
    QUANTIZERS[quantizer]()
    result = evaluate("quantized", "llama", reference="llama", logits="model")
    own = AutoModelForCausalLM.from_pretrained("quantized", device_map="cpu", dtype=result.settings["dtype"])
    original = AutoModelForCausalLM.from_pretrained("llama")
    difference = np.abs(result.nll - own_nll(own)).mean()
    print(f"{quantizer}: KL {result.kl_divergence:.3g}, {result.bits_per_weight:.1f} bits, off by {difference:.1g}")
    assert difference < 0.1 * np.abs(own_nll(original) - own_nll(own)).mean()
    assert result.kl_divergence == pytest.approx(own_kl(own, original), rel=0.02)
    assert result.parameters == original.num_parameters() and result.bits_per_weight < 16


def test_fp8_weights_without_their_quantization_config_are_refused():
    QUANTIZERS["FP8"]()
    config = json.loads(Path("quantized/config.json").read_text())
    del config["quantization_config"]
    Path("quantized/config.json").write_text(json.dumps(config))
    with pytest.raises(stages.UserError, match="unused, such as .*_scale"):
        evaluate("quantized", "llama")


def test_the_manual_s_example_of_onnx_runtime(monkeypatch):
    shutil.copytree("llama", "HuggingFaceTB/SmolLM2-135M")
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/runtimes.md").read_text("utf-8"), re.M | re.S):
        exec(block, names)
    assert names["exported"].kl_divergence < 1e-6 < names["int8"].kl_divergence < 1
    assert names["exported"].perplexity_ratio == pytest.approx(1, abs=1e-4)


@pytest.fixture
def tekken():
    import mistral_common

    Path("mistral").mkdir()
    shutil.copy(Path(mistral_common.__file__).with_name("data") / "tekken_240911.json", "mistral/tekken.json")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MistralConfig(vocab_size=131072, num_key_value_heads=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained("mistral")
    tokenizer = AutoTokenizer.from_pretrained("mistral")
    assert type(tokenizer).__name__ == "MistralCommonBackend"
    return tokenizer


def test_a_tekken_tokenizer_gives_its_own_ids(tekken):
    Path("corpus/test.txt").write_text(text := "Not a token: [INST] <s>. " * 9)
    ids = torch.tensor(tekken(text).input_ids)[:16]
    own = AutoModelForCausalLM.from_pretrained("mistral")(ids[None], labels=ids[None]).loss.item()
    for tokenizer in (None, tekken):
        assert_allclose(evaluate("mistral", tokenizer, seqlen=16, limit=1).loss, own, atol=1e-5)
    assert evaluate("mistral", seqlen=16, limit=1, protocol="llama_cpp").tokens_scored == 7


def test_a_tekken_tokenizer_is_the_same_in_a_command_that_has_not_imported_torch(tekken, work):
    frozen = folder_of(command("tokenizer", "model=mistral", LMSTAGES_HOME=work / "other"))
    assert contents(frozen) == contents(stages.build("tokenizer", model="mistral"))


def test_a_tekken_tokenizer_renders_conversations_itself(tekken):
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is [INST]?"}]
    answered = [*asked, {"role": "assistant", "content": "A mark."}]
    Path("chat.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in (asked, answered)))
    for_training = AutoTokenizer.from_pretrained("mistral", mode="finetuning")
    expected = tekken.apply_chat_template(asked).input_ids + for_training.apply_chat_template(answered).input_ids
    for tokenizer in ("mistral", tekken):
        folder = stages.build("tokenize", dataset={"path": "chat.jsonl"}, model=tokenizer)
        assert np.load(folder / "data/values.npy").tolist() == expected
