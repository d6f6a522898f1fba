"""A tiny random GGUF file of each architecture that llama.cpp and transformers both run. No setting is a default."""

import gguf
import numpy as np
from transformers import AutoTokenizer

from tests.scoring.ggufs import describe_tokenizer

WIDTH, HEADS, KV_HEADS, INNER, EXPERT, EXPERTS, VOCABULARY = 128, 4, 2, 96, 64, 4, 320
SIZES = {"context_length": 256, "embedding_length": WIDTH, "block_count": 2, "feed_forward_length": INNER}
HEAD_COUNTS = {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS}
RMS = SIZES | HEAD_COUNTS | {"attention.layer_norm_rms_epsilon": 0.01, "rope.freq_base": 50.0}
PLAIN_NORM = SIZES | {"attention.head_count": HEADS, "attention.layer_norm_epsilon": 0.01}
WIDE_HEADS = {"attention.key_length": 64, "attention.value_length": 64}
MIXTURE = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": EXPERT}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def norms(*names, size=WIDTH):
    return weights(**dict.fromkeys(names, (size,)))


def biased(tensors):
    return tensors | {name.replace(".weight", ".bias"): shape[:-1] or shape for name, shape in tensors.items()}


def attention(head=32):
    shared = (KV_HEADS * head, WIDTH)
    return weights(attn_q=(HEADS * head, WIDTH), attn_k=shared, attn_v=shared)


def output(head=32):
    return weights(attn_output=(WIDTH, HEADS * head))


NORMS, TOP = norms("attn_norm", "ffn_norm"), norms("output_norm") | weights(output=(VOCABULARY, WIDTH))
UNGATED = weights(ffn_up=(INNER, WIDTH), ffn_down=(WIDTH, INNER))
GATED = UNGATED | weights(ffn_gate=(INNER, WIDTH))
FOURFOLD = weights(ffn_up=(4 * WIDTH, WIDTH), ffn_down=(WIDTH, 4 * WIDTH))
ROUTED = weights(ffn_gate_inp=(EXPERTS, WIDTH), ffn_down_exps=(EXPERTS, WIDTH, EXPERT))
ROUTED |= weights(ffn_gate_exps=(EXPERTS, EXPERT, WIDTH), ffn_up_exps=(EXPERTS, EXPERT, WIDTH))
SHARED = weights(ffn_gate_inp_shexp=(WIDTH,), ffn_down_shexp=(WIDTH, INNER))
SHARED |= weights(ffn_gate_shexp=(INNER, WIDTH), ffn_up_shexp=(INNER, WIDTH))
LLAMA = NORMS | attention() | output() | GATED
HEAD_NORMS = norms("attn_q_norm", "attn_k_norm", size=64)
GEMMA = NORMS | attention(64) | output(64) | GATED | norms("post_attention_norm", "post_ffw_norm")
GEMMA_SETTINGS = RMS | WIDE_HEADS | {"attention.sliding_window": 8, "final_logit_softcapping": 3.0}
FUSED = biased(NORMS | output() | FOURFOLD | weights(attn_qkv=(3 * WIDTH, WIDTH)))
WITH_BIAS = biased(norms("output_norm")) | weights(output=(VOCABULARY, WIDTH))
FOUR_TIMES = {"feed_forward_length": 4 * WIDTH}
DELTA_SETTINGS = RMS | WIDE_HEADS | {"rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]}
DELTA_SETTINGS |= {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2, "ssm.time_step_rank": 4}
DELTA_SETTINGS |= {"ssm.inner_size": 128, "full_attention_interval": 2}
DELTA = weights(attn_qkv=(256, WIDTH), attn_gate=(128, WIDTH), ssm_conv1d=(256, 4), ssm_out=(WIDTH, 128))
DELTA |= weights(ssm_beta=(4, WIDTH), ssm_alpha=(4, WIDTH), ssm_norm=(32,)) | {"ssm_dt.bias": (4,), "ssm_a": (4,)}
GATED_ATTENTION = attention(64) | output(64) | HEAD_NORMS | weights(attn_q=(2 * HEADS * 64, WIDTH))
HYBRID = [norms("attn_norm", "post_attention_norm") | layer for layer in (DELTA, GATED_ATTENTION)]

# By name: the settings, the tensors of a layer or of each layer, and the tensors outside the layers.
ARCHITECTURES = {
    "llama": (RMS | {"rope.dimension_count": 32}, LLAMA, TOP),
    "llama linear": (RMS | LINEAR, LLAMA, TOP),
    "qwen2": (RMS | YARN, LLAMA | biased(attention()), TOP),
    "qwen2moe": (
        RMS | MIXTURE | {"expert_shared_feed_forward_length": INNER},
        NORMS | biased(attention()) | output() | ROUTED | SHARED,
        TOP,
    ),
    "qwen3": (RMS | WIDE_HEADS, LLAMA | attention(64) | output(64) | HEAD_NORMS, TOP),
    "qwen3moe": (RMS | WIDE_HEADS | MIXTURE, NORMS | attention(64) | output(64) | HEAD_NORMS | ROUTED, TOP),
    "qwen35": (DELTA_SETTINGS, [layer | GATED for layer in HYBRID], TOP),
    "qwen35moe": (
        DELTA_SETTINGS | MIXTURE | {"expert_shared_feed_forward_length": INNER},
        [layer | ROUTED | SHARED for layer in HYBRID],
        TOP,
    ),
    "gpt-oss": (
        RMS | WIDE_HEADS | MIXTURE | {"attention.sliding_window": 8, "feed_forward_length": EXPERT},
        norms("attn_norm", "post_attention_norm")
        | biased(attention(64) | output(64) | ROUTED)
        | weights(attn_sinks=(4,)),
        TOP,
    ),
    "minimax-m2": (
        RMS
        | WIDE_HEADS
        | MIXTURE
        | {"rope.dimension_count": 32, "expert_gating_func": 2, "feed_forward_length": EXPERT},
        NORMS
        | attention(64)
        | output(64)
        | ROUTED
        | weights(attn_q_norm=(256,), attn_k_norm=(128,))
        | {"exp_probs_b.bias": (EXPERTS,)},
        TOP,
    ),
    "lfm2": (
        RMS | {"attention.head_count_kv": [0, KV_HEADS], "shortconv.l_cache": 3, "vocab_size": VOCABULARY},
        [
            NORMS
            | GATED
            | {"shortconv.conv.weight": (WIDTH, 3), "shortconv.in_proj.weight": (3 * WIDTH, WIDTH)}
            | {"shortconv.out_proj.weight": (WIDTH, WIDTH)},
            LLAMA | norms("attn_q_norm", "attn_k_norm", size=32),
        ],
        norms("token_embd_norm"),
    ),
    "phi3": (
        RMS | {"rope.dimension_count": 24, "rope.scaling.original_context_length": 256, "attention.sliding_window": 0},
        NORMS | output() | weights(attn_qkv=(256, WIDTH), ffn_up=(2 * INNER, WIDTH), ffn_down=(WIDTH, INNER)),
        TOP,
    ),
    "gemma2": (GEMMA_SETTINGS | {"attn_logit_softcapping": 2.0}, GEMMA, norms("output_norm")),
    "gemma3": (GEMMA_SETTINGS | LINEAR | {"block_count": 6}, GEMMA | HEAD_NORMS, norms("output_norm")),
    "falcon": (
        PLAIN_NORM | FOUR_TIMES | {"attention.head_count_kv": 1, "tensor_data_layout": "jploski"},
        biased(norms("attn_norm")) | output() | FOURFOLD | weights(attn_qkv=(192, WIDTH)),
        biased(norms("output_norm")),
    ),
    "falcon grouped": (
        PLAIN_NORM | FOUR_TIMES | HEAD_COUNTS,
        biased(norms("attn_norm", "attn_norm_2")) | output() | FOURFOLD | weights(attn_qkv=(256, WIDTH)),
        biased(norms("output_norm")),
    ),
    "bloom": (PLAIN_NORM | FOUR_TIMES, FUSED, biased(norms("output_norm", "token_embd_norm"))),
    "gpt2": (PLAIN_NORM | FOUR_TIMES, FUSED, biased(norms("output_norm")) | weights(position_embd=(256, WIDTH))),
    "stablelm": (
        PLAIN_NORM | HEAD_COUNTS | {"rope.dimension_count": 16, "use_parallel_residual": True},
        LLAMA | biased(NORMS),
        WITH_BIAS,
    ),
    "starcoder2": (
        PLAIN_NORM | HEAD_COUNTS | {"rope.freq_base": 50.0},
        biased(NORMS | attention() | output() | UNGATED),
        WITH_BIAS,
    ),
    "nemotron": (
        PLAIN_NORM | HEAD_COUNTS | {"rope.freq_base": 50.0, "rope.dimension_count": 8, "rope.scaling.type": "none"},
        biased(NORMS) | attention() | output() | UNGATED,
        WITH_BIAS,
    ),
    "mamba": (
        SIZES
        | {"feed_forward_length": 0, "attention.head_count": 0, "attention.layer_norm_rms_epsilon": 0.01}
        | {"ssm.conv_kernel": 4, "ssm.inner_size": 256, "ssm.state_size": 16, "ssm.time_step_rank": 8},
        norms("attn_norm")
        | weights(ssm_in=(512, WIDTH), ssm_x=(40, 256), ssm_out=(WIDTH, 256))
        | biased(weights(ssm_conv1d=(256, 4), ssm_dt=(256, 8)))
        | {"ssm_a": (256, 16), "ssm_d": (256,)},
        TOP,
    ),
}


def write_architecture(name, path, tokenizer, **more):
    settings, layers, outside = ARCHITECTURES[name]
    architecture, rng = name.split()[0], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("tiny")
    for key, value in (settings | more).items():
        adders = {float: writer.add_float32, int: writer.add_uint32, bool: writer.add_bool, str: writer.add_string}
        adders.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    describe_tokenizer(writer, AutoTokenizer.from_pretrained(tokenizer), "gpt-2")
    layers = layers if isinstance(layers, list) else [layers] * settings["block_count"]
    shapes = {f"blk.{number}.{key}": shape for number, layer in enumerate(layers) for key, shape in layer.items()}
    for key, shape in (weights(token_embd=(VOCABULARY, WIDTH)) | outside | shapes).items():
        values = rng.normal(size=shape) * (0.2 if len(shape) == 1 else 1.5 / shape[-1] ** 0.5)
        values = -np.exp(values) if key.endswith("ssm_a") else values + ("norm" in key and key.endswith("weight"))
        writer.add_tensor(key, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
