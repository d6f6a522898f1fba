"""Tiny models whose matrices are used in unusual ways."""

from tests.scoring.tiny import tiny

_HEADS = {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_DEEPSEEK = {"intermediate_size": 32, "moe_intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4}
_DEEPSEEK |= {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
}
SIZES = {
    "mixtral": {"intermediate_size": 32},
    "granitemoe": _HEADS | _ROUTED,
    "llama4_text": _HEADS | _ROUTED | {"intermediate_size_mlp": 32},
    "gpt_oss": _HEADS | _ROUTED,
    "jetmoe": _ROUTED | {"intermediate_size": 32, "num_key_value_heads": 2, "kv_channels": 16},
    "deepseek_v32": _DEEPSEEK | _LATENT | {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 16},
    "mamba": {"time_step_rank": 32, "state_size": 32},
}


def family(name, **changes):
    return tiny(name, **{"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 0} | SIZES.get(name, {}) | changes)
