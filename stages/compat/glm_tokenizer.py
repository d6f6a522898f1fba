"""A Hugging Face tokenizer behind the two methods that GLM's datasets call."""

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from stages.messages import UserError
from stages.tokens.loading import load_tokenizer
from stages.tokens.tokenizer import as_tokenizer


class GLMTokenizer:
    """`commands` name the token, or give the id, of any of ENC, MASK, gMASK, sop, eos and pad.

    Those left out are the tokenizer's own CLS, mask, EOS and pad tokens, and GLM's spellings of the other two.
    """

    def __init__(self, tokenizer: Any, **commands: str | int) -> None:
        self.tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer
        self.encoder = as_tokenizer(self.tokenizer).encoder(add_special_tokens=False)
        defaults = {
            "ENC": self.tokenizer.cls_token or "[CLS]",
            "MASK": self.tokenizer.mask_token or "[MASK]",
            "gMASK": "[gMASK]",
            "sop": "<|startofpiece|>",
            "eos": self.tokenizer.eos_token,
            "pad": self.tokenizer.pad_token or self.tokenizer.eos_token,
        }
        if unknown := sorted(set(commands) - set(defaults)):
            raise UserError(f"GLM has no command {unknown[0]}. Its commands are {', '.join(defaults)}.")
        self.commands = defaults | commands

    def EncodeAsIds(self, text: str) -> SimpleNamespace:
        return SimpleNamespace(tokenization=self.encoder.encode(text).tolist())

    def get_command(self, name: str) -> SimpleNamespace:
        token = self.commands[name]
        if isinstance(token, int):
            return SimpleNamespace(Id=token)
        token_id = None if token is None else self.tokenizer.convert_tokens_to_ids(token)
        if token_id is None or self.tokenizer.convert_ids_to_tokens(token_id) != token:
            raise UserError(
                f"The tokenizer has no token {token!r} for GLM's {name}. "
                f'Name one of its tokens: GLMTokenizer(tokenizer, {name}="...").'
            )
        return SimpleNamespace(Id=token_id)


def glm_style(tokenizer: Any) -> Any:
    return tokenizer if hasattr(tokenizer, "get_command") else GLMTokenizer(tokenizer)


def encode_all(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    if not isinstance(tokenizer, GLMTokenizer):
        return [tokenizer.EncodeAsIds(text).tokenization for text in texts]
    tokens = tokenizer.encoder.encode_all(texts)
    return [tokens[index].tolist() for index in range(len(tokens))]
