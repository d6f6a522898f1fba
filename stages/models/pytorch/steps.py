"""Runs a long window in steps, so that memory is the weights, the KV cache and one step.

A window that runs whole needs no KV cache, but one layer's activations for all its tokens. It takes steps only if those
save memory.
"""

from typing import Any

import torch
from torch import Tensor

from stages.models.context import has_dynamic_rope, long_rope_boundary, text_setting
from stages.models.pytorch.forward import dtype_of
from stages.models.pytorch.network import Network
from stages.scoring.session import is_out_of_memory
from stages.util.libraries import has_caches_for_steps

MAX_WHOLE, STEP = 4096, 1024  # tokens


def has_quadratic_attention(config: Any) -> bool:
    """Eager attention holds a score for each pair of tokens, and a sliding window a mask."""
    is_eager = getattr(config, "_attn_implementation", None) == "eager" and text_setting(config, "num_attention_heads")
    return bool(is_eager or text_setting(config, "sliding_window") or text_setting(config, "attention_chunk_size"))


def can_step(network: Network, probe: Tensor) -> bool:
    """Whether steps give the model's own states. Some RoPE depends on the length of the whole input."""
    config = getattr(network.model, "config", None)
    if config is None or not has_caches_for_steps() or has_dynamic_rope(config) or long_rope_boundary(config):
        return False
    if network.head.weight is None or network.spans_batch:
        return False
    ids = probe.repeat(8)[None, :8]
    try:
        found, expected = states_in_steps(network, ids, 3).float(), network.states(ids).float()
    except Exception as error:  # a model without such a cache fails in its own way
        if is_out_of_memory(error):
            raise
        return False
    tolerance = 1e-4 if dtype_of(network.model) == "float32" else 0.05
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())


def states_in_steps(network: Network, ids: Tensor, step: int) -> Tensor:
    states, cache = [], None

    def take(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        states.append(inputs[0])
        return inputs[0][:, :0]  # the head then has nothing to do

    assert network.output_layer is not None
    with network.output_layer.register_forward_pre_hook(take, prepend=True):
        for piece in ids.split(step, 1):
            cache = network.model(piece, past_key_values=cache, use_cache=True)["past_key_values"]
    return torch.cat(states, 1)
