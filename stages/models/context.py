"""What a model's config says: how many tokens the model takes at once, its RoPE, and its special ids."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stages.messages import UserError

_LIMITS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "context_length",
    "model_max_length",
    "max_target_positions",
    "max_sequence_length",
)
_TRAINING_LENGTHS = ("n_ctx", "seq_length")  # a model such as BLOOM, with no position table, also runs beyond these
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")  # the second is the name in older configs
_STRETCHING = ("linear", "dynamic", "yarn")  # kinds of RoPE scaling that lengthen the context by their factor


class Context(NamedTuple):
    tokens: int | None  # as the config states it, which is what defaults go by
    limit: int | None = None  # the longest window that the model takes, if it has a limit

    def less(self, tokens: int) -> "Context":
        return Context(*(None if length is None else length - tokens for length in self))

    def check(self, seqlen: int) -> None:
        if self.limit and seqlen > self.limit:
            raise UserError(
                f"seqlen={seqlen} is beyond the model's context of {self.limit} tokens. Set seqlen={self.limit}."
            )


def context_of(config: Any) -> Context:
    """`config` is a transformers config or the content of a config.json."""
    for key in (*_LIMITS, *_TRAINING_LENGTHS):
        tokens = text_setting(config, key)
        if isinstance(tokens, int) and tokens > 0:
            return Context(tokens, max(tokens, _stretched(config, tokens)) if key in _LIMITS else None)
    return Context(None)


def rope_type(config: Any) -> str | None:
    return rope_setting(config, "rope_type") or rope_setting(config, "type")


def original_context(config: Any) -> int:
    """LongRoPE changes every position's encoding once the input is longer than this. 0 if there is no such length."""
    key = "original_max_position_embeddings"
    return text_setting(config, key) or rope_setting(config, key) or 0


def long_rope_boundary(config: Any) -> int:
    """`original_context` for LongRoPE, and 0 for scalings such as YaRN, which state one too."""
    return original_context(config) if rope_setting(config, "long_factor") else 0


def cache_length(config: Any, lengths: np.ndarray, length: int) -> int:
    """The context that llama.cpp needs for one of these input lengths. Its size picks LongRoPE's factors."""
    boundary = original_context(config)
    return int(lengths[lengths <= boundary].max() if length <= boundary else lengths.max())


def has_dynamic_rope(config: Any) -> bool:
    """Whether the model's RoPE depends on the input's length beyond the context, in any kind of layer."""
    return any("dynamic" in str(text_setting(config, section)) for section in _ROPE_SECTIONS)


def token_config(config: Any) -> dict[str, Any]:
    return {key: text_setting(config, key) for key in ("model_type", "vocab_size", "bos_token_id", "eos_token_id")}


def _stretched(config: Any, tokens: int) -> int:
    if rope_type(config) not in _STRETCHING:
        return tokens
    original = rope_setting(config, "original_max_position_embeddings") or tokens
    return int(original * (rope_setting(config, "factor") or 1))


def text_setting(config: Any, key: str) -> Any:
    """A setting of the language model, which a multimodal config keeps in a section of its own."""
    if isinstance(config, Mapping):
        sections = (config.get("text_config") or {}, config)
        return next((section[key] for section in sections if key in section), None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    return getattr(config, key, None)


def rope_setting(config: Any, key: str) -> Any:
    for section in _ROPE_SECTIONS:
        if rope := text_setting(config, section):
            return rope.get(key)
    return None
