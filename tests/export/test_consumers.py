"""Other tools take the output. They are imported inside the tests, since only the `consumers` extra has them."""

import numpy as np
import pytest
import torch

from stages.export import megatron
from stages.export.samples import to_dataset
from stages.export.training import ChunkDataset
from stages.util.ragged import Ragged

pytestmark = pytest.mark.consumers


def small_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50257, **sizes))


@pytest.mark.parametrize("source", ["get_auto_dataset", "build_indexed_dataset", "chunk"])
def test_trainer_learns(build, corpus, gpt2, tmp_path, source):
    from transformers import Trainer, TrainingArguments, default_data_collator

    from stages.compat import mistral

    if source == "chunk":
        train = ChunkDataset(build("chunk", chunker="documents", seqlen=16))
    elif source == "get_auto_dataset":
        train = mistral.get_auto_dataset(gpt2, None, str(corpus.parent), None, 0.1, 16, 1, stride=8)["train"]
    else:
        train = mistral.build_indexed_dataset(gpt2, None, "mine", None, str(corpus.parent), 16, 8)["train"]
    options = {"max_steps": 8, "learning_rate": 0.02, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments(tmp_path, per_device_train_batch_size=4, use_cpu=True, **options)
    trainer = Trainer(small_model(), arguments, default_data_collator, train)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == 8 and losses[-1] < losses[0] - 1


def test_megatron_reads_the_documents(build, gpt2, texts, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    megatron.write_megatron(build("tokenize"), tmp_path / "out", eod=50256)
    theirs, expected = IndexedDataset(str(tmp_path / "out")), gpt2(texts).input_ids
    assert [theirs[index].tolist() for index in range(len(theirs))] == [[*ids, 50256] for ids in expected if ids]
    assert np.diff(theirs.document_indices).tolist() == [int(bool(ids)) for ids in expected]


@pytest.mark.parametrize(("size", "dtype"), [(50_257, np.uint16), (262_144, np.int32)])
def test_megatron_writes_the_same_bytes(tmp_path, size, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    documents = [[1, size - 1], [], [3, 4, 5]]
    megatron.write_indexed(Ragged.of(documents), size, tmp_path / "ours")
    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for ids in documents:
        builder.add_document(ids, [len(ids)] if ids else [])
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()


def test_llm_compressor_calibrates_on_the_samples(build, gpt2, tmp_path):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier
    from transformers import AutoModelForCausalLM

    small_model().save_pretrained(tmp_path)
    model, seen = AutoModelForCausalLM.from_pretrained(tmp_path), set()
    samples = to_dataset(build("sample", seqlen=16, nsamples=8))
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.update(map(tuple, ids[0].tolist())))
    before = model.model.layers[0].mlp.up_proj.weight.clone()
    recipe = GPTQModifier(targets="Linear", scheme="W8A16", ignore=["lm_head"])
    oneshot(model=model, processor=gpt2, dataset=samples, recipe=recipe, num_calibration_samples=8, max_seq_length=16)
    layer = model.model.layers[0].mlp.up_proj
    assert seen == set(map(tuple, samples["input_ids"]))
    assert layer.weight_scale.min() > 0 and 0 < (layer.weight - before).abs().max() < 0.01
