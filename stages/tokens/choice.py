"""Which of the tokenizers that a model's files allow is built."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenizerChoice:
    slow_tokenizer: bool = False
    tokenizer_json: bool = False
    no_legacy: bool = False
    rebuilt_tokenizer: bool = False
