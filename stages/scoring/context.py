"""How many tokens a model can take at once, according to its config."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stages.messages import UserError

_LIMITS = ("max_position_embeddings", "n_positions", "max_seq_len")
_TRAINING_LENGTHS = ("n_ctx", "seq_length")  # a model such as BLOOM, with no position table, also runs beyond these


class Context(NamedTuple):
    tokens: int | None  # None if the config states none
    is_limit: bool = False


def context_of(config: Any) -> Context:
    """`config` is a transformers config or the content of a config.json."""
    for key in (*_LIMITS, *_TRAINING_LENGTHS):
        tokens = text_setting(config, key)
        if isinstance(tokens, int) and tokens > 0:
            if "yarn" in (rope_setting(config, "rope_type"), rope_setting(config, "type")):
                original = rope_setting(config, "original_max_position_embeddings") or tokens
                tokens = max(tokens, int(original * (rope_setting(config, "factor") or 1)))
            return Context(tokens, is_limit=key in _LIMITS)
    return Context(None)


def check_context(config: Any, seqlen: int) -> None:
    tokens, is_limit = context_of(config)
    if tokens and is_limit and seqlen > tokens:
        raise UserError(f"seqlen={seqlen} is beyond the model's context of {tokens} tokens. Set seqlen={tokens}.")


def text_setting(config: Any, key: str) -> Any:
    """A setting of the language model, which a multimodal config keeps in a section of its own."""
    if isinstance(config, Mapping):
        return config["text_config"].get(key) if config.get("text_config") else config.get(key)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    return getattr(config, key, None)


def rope_setting(config: Any, key: str) -> Any:
    for section in ("rope_parameters", "rope_scaling"):  # the second is the name in older configs
        if rope := text_setting(config, section):
            return rope.get(key)
    return None
