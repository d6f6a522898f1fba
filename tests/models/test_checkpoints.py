"""A checkpoint's figure is that of its own forward pass on all of its weights, or it is refused."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import stages
from stages.messages import DataWarning
from tests.corpus.hub import Hub
from tests.models.plain import evaluate, own_nll
from tests.projects import command, contents, edit_json, folder_of, perplexity_in, write_tokenizer
from tests.scoring.ggufs import write_llama


def add_tensors(path, *names):
    save_file(load_file(path) | {name: torch.ones(64) for name in names}, path, {"format": "pt"})


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.input_scale",
        "scales.first",
    ],
)
def test_a_tensor_that_loading_leaves_unused_is_refused_by_name(name):
    add_tensors("llama/model.safetensors", name)
    with pytest.raises(stages.UserError, match=f"unused, such as {name}"):
        evaluate("llama")


@pytest.mark.filterwarnings("error::stages.messages.DataWarning")
def test_old_buffers_load_silently_and_a_draft_head_with_a_warning():
    expected = evaluate("llama").nll
    add_tensors("llama/model.safetensors", "model.layers.0.self_attn.rotary_emb.inv_freq")
    assert_allclose(evaluate("llama").nll, expected)
    add_tensors("llama/model.safetensors", "mtp.fc.weight", "model.layers.2.eh_proj.weight")
    edit_json("llama/config.json", num_nextn_predict_layers=1)
    for _ in range(2):  # also from the cache
        with pytest.warns(DataWarning, match="left out 2 tensors"):
            assert_allclose(evaluate("llama").nll, expected)


def test_the_size_is_that_of_the_stored_weights():
    model = AutoModelForCausalLM.from_pretrained("llama").bfloat16()
    model.save_pretrained("sharded", max_shard_size="60KB")
    result = evaluate("sharded", "llama")
    assert (result.size_bytes, result.parameters) == (2 * model.num_parameters(), model.num_parameters())
    assert result.bits_per_weight == 16


def test_threads_load_each_model_in_its_own_dtype():
    folders = [write_llama(Path(f"model{seed}"), seed) for seed in range(6)]
    dtypes = ["float32", "bfloat16"] * 3
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda folder, dtype: evaluate(folder, dtype=dtype), folders, dtypes))
    assert [result.settings["dtype"] for result in results] == dtypes
    for folder, result in list(zip(folders, results, strict=True))[::2]:
        assert_allclose(result.nll, own_nll(AutoModelForCausalLM.from_pretrained(folder)), atol=1e-4)


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_rope_scaling_lengthens_the_context(kind):
    config = json.loads(Path("llama/config.json").read_text())
    config.pop("rope_parameters", None)
    Path("llama/config.json").write_text(json.dumps(config | {"rope_scaling": {"type": kind, "factor": 2.0}}))
    expected = own_nll(AutoModelForCausalLM.from_pretrained("llama"), 128)
    assert_allclose(evaluate("llama", seqlen=128).nll, expected, atol=1e-4)
    assert evaluate("llama", seqlen=None).settings["seqlen"] == 64
    with pytest.raises(stages.UserError, match="context of 128"):
        evaluate("llama", seqlen=129)


def test_a_context_under_another_key_is_the_default():
    config = transformers.RwkvConfig(vocab_size=320, context_length=48, hidden_size=16, num_hidden_layers=2)
    transformers.RwkvForCausalLM(config).save_pretrained("rwkv")
    assert evaluate("rwkv", "llama", seqlen=None, limit=1).settings["seqlen"] == 48


def test_lm_eval_takes_the_model_s_whole_context_as_the_harness_does():
    edit_json("llama/config.json", max_position_embeddings=8192)
    assert evaluate("llama", protocol="lm_eval", seqlen=None).settings["seqlen"] == 8192
    assert evaluate("llama", protocol="sliding", seqlen=None).settings["seqlen"] == 2048


TEXT = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 48, "initializer_range": 0.2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "mistral3": (TEXT | {"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 8}),
    "gemma3": (TEXT, VISION),
    "qwen2_5_vl": (
        TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 100.0}},
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
}


@pytest.mark.newest
@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_is_scored_on_text(family):
    text, vision = MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(family, text_config=dict(text), vision_config=dict(vision))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(family)
    result = evaluate(family, "llama", seqlen=None)
    assert_allclose(result.nll, own_nll(model, 48), atol=1e-4)


def test_weights_that_were_fetched_serve_offline_from_another_home(tmp_path):
    AutoModelForCausalLM.from_pretrained("llama").save_pretrained("sharded", max_shard_size="100KB")
    write_tokenizer("sharded")
    files = {str(path): data for path, data in contents(Path("sharded")).items()}
    words = ["model=team/model", "dataset.path=corpus", "seqlen=32"]
    with Hub() as hub:
        hub.add("team/model", files | {"pytorch_model.bin": b"-", "onnx/model.onnx": b"-"})
        variables = hub.environment(tmp_path / "hub")
        command("download", "--weights", *words[:2], **variables)
        assert not {"pytorch_model.bin", "model.onnx"} & set(hub.downloads())
    shutil.rmtree(tmp_path / "home")
    done = command("evaluate", *words, **variables | {"HF_HUB_OFFLINE": "1"})
    assert perplexity_in(folder_of(done)) == pytest.approx(evaluate("llama").perplexity)
