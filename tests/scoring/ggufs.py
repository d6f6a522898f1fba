"""GGUF files of Llama models, written as llama.cpp's converter writes them."""

import json

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.projects import write_tokenizer
from tests.scoring.tiny import tiny


def write_llama(folder, seed=0, **changes):
    """A random Llama and its tokenizer."""
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "tie_word_embeddings": True}
    tiny(seed=seed, **sizes | changes).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def convert(source, path, kind="F32", *, pre="gpt-2", architecture="llama", parts_of=0, extra=None, settings=None):
    """Write the model at `source` with matrices of the type `kind`. Returns it with the weights that the file holds.

    `parts_of` is the most tensors in a part, `extra` has more tensors, and `settings` the writer's calls to make.
    """
    model = AutoModelForCausalLM.from_pretrained(source).float()
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=parts_of)
    _describe_model(writer, model.config)
    describe_tokenizer(writer, AutoTokenizer.from_pretrained(source), pre)
    for name, value in (settings or {}).items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model.config.model_type.upper()], model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored_as = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        packed = gguf.quantize(weight.detach().numpy(), stored_as)
        weight.data = torch.from_numpy(gguf.dequantize(packed, stored_as).copy())
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring rows of a head
            half = model.config.hidden_size // model.config.num_attention_heads // 2
            packed = packed.reshape(-1, 2, half, packed.shape[1]).swapaxes(1, 2).reshape(packed.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), packed, raw_dtype=stored_as)
    for name, values in (extra or {}).items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def _describe_model(writer, config):
    writer.add_name("model")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.hidden_size // config.num_attention_heads)
    writer.add_rope_freq_base(getattr(config, "rope_theta", None) or config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)


def describe_tokenizer(writer, tokenizer, pre):
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([3 if index in tokenizer.added_tokens_decoder else 1 for index in range(len(tokenizer))])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
