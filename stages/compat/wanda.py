"""Wanda's `lib/data.py`, and the perplexity of its `lib/eval.py`."""

from typing import Any

from stages.compat.common import Pairs, Repository, TokenizerWrapper, as_windows, by_substring, set_seed
from stages.compat.losses import perplexity_of_window_means

__all__ = ["TokenizerWrapper", "eval_ppl", "get_c4", "get_loaders", "get_wikitext2", "set_seed"]

_WANDA = Repository("wanda")


def get_wikitext2(nsamples: int, seed: int, seqlen: int, tokenizer: Any) -> tuple[Pairs, Any]:
    return _WANDA.pairs_and_encoding("wikitext2", tokenizer, nsamples, seed, seqlen)


def get_c4(nsamples: int, seed: int, seqlen: int, tokenizer: Any) -> tuple[Pairs, TokenizerWrapper]:
    pairs, encoding = _WANDA.pairs_and_encoding("c4", tokenizer, nsamples, seed, seqlen)
    return pairs, TokenizerWrapper(encoding.input_ids)


def get_loaders(
    name: str, nsamples: int = 128, seed: int = 0, seqlen: int = 2048, tokenizer: Any = None
) -> tuple[Pairs, Any]:
    return by_substring(name, {"wikitext2": get_wikitext2, "c4": get_c4})(nsamples, seed, seqlen, tokenizer)


def eval_ppl(args: Any, model: Any, tokenizer: Any, device: Any = "cuda:0") -> float:
    """The perplexity of WikiText-2 in windows of `model.seqlen`, which the script sets. `args` is not read."""
    windows = as_windows(_WANDA.evaluation_ids("wikitext2", tokenizer, model.seqlen), model.seqlen)
    return perplexity_of_window_means(model, windows, device).item()
