"""SparseGPT's `datautils.py`. It takes GPTQ's call, and gives other samples."""

from typing import Any

from stages.compat.common import Pairs, Repository, TokenizerWrapper, by_substring, check_tokenizer_is_given, set_seed
from stages.tokens.loading import load_tokenizer
from stages.util.libraries import has_slow_tokenizers

__all__ = ["get_c4", "get_loaders", "get_ptb", "get_tokenizer", "get_wikitext2", "set_seed"]

_SPARSEGPT = Repository("sparsegpt")


def get_tokenizer(model: Any) -> Any:
    check_tokenizer_is_given(model)
    return load_tokenizer(model, use_fast=not has_slow_tokenizers())


def get_wikitext2(nsamples: int, seed: int, seqlen: int, model: Any, tokenizer: Any = None) -> tuple[Pairs, Any]:
    return _load("wikitext2", nsamples, seed, seqlen, model if tokenizer is None else tokenizer)


def get_ptb(nsamples: int, seed: int, seqlen: int, model: Any, tokenizer: Any = None) -> tuple[Pairs, Any]:
    return _load("ptb", nsamples, seed, seqlen, model if tokenizer is None else tokenizer)


def get_c4(nsamples: int, seed: int, seqlen: int, model: Any, tokenizer: Any = None) -> tuple[Pairs, TokenizerWrapper]:
    pairs, encoding = _load("c4", nsamples, seed, seqlen, model if tokenizer is None else tokenizer)
    return pairs, TokenizerWrapper(encoding.input_ids)


def get_loaders(
    name: str, nsamples: int = 128, seed: int = 0, seqlen: int = 2048, model: Any = ""
) -> tuple[Pairs, Any]:
    load = by_substring(name, {"wikitext2": get_wikitext2, "ptb": get_ptb, "c4": get_c4})
    return load(nsamples, seed, seqlen, model)


def _load(dataset: str, nsamples: int, seed: int, seqlen: int, tokenizer: Any) -> tuple[Pairs, Any]:
    return _SPARSEGPT.pairs_and_encoding(dataset, tokenizer, nsamples, seed, seqlen)
