"""The loaders and the perplexity of EfficientQAT's `datautils_block.py`."""

import random
from collections.abc import Sequence
from typing import Any

from stages.compat.common import Pairs, Repository, as_pairs, as_windows, by_substring
from stages.compat.losses import perplexity_of_window_means
from stages.messages import UserError

_EFFICIENTQAT = Repository("efficientqat")


def get_wikitext2(tokenizer: Any, train_size: int, val_size: int, seed: int, seqlen: int, test_only: bool) -> Any:
    if test_only:
        return _EFFICIENTQAT.encoding("wikitext2", tokenizer, seqlen)
    return _train_and_validation("wikitext2", tokenizer, train_size, val_size, seed, seqlen)


def get_c4(tokenizer: Any, train_size: int, val_size: int, seed: int, seqlen: int, test_only: bool) -> Any:
    if test_only:
        return _EFFICIENTQAT.c4_spans(tokenizer, seqlen)
    return _train_and_validation("c4", tokenizer, train_size, val_size, seed, seqlen)


def get_redpajama(tokenizer: Any, train_size: int, val_size: int, seed: int, seqlen: int) -> tuple[Pairs, Pairs]:
    return _train_and_validation("pajama", tokenizer, train_size, val_size, seed, seqlen)


def get_loaders(
    name: str,
    tokenizer: Any,
    train_size: int = 128,
    val_size: int = 64,
    seed: int = 0,
    seqlen: int = 2048,
    test_only: bool = False,
) -> Any:
    """Train and validation pairs or, with `test_only`, the evaluation text. RedPajama has none, and ignores that."""
    load = by_substring(name, {"wikitext2": get_wikitext2, "c4": get_c4, "redpajama": get_redpajama})
    if load is get_redpajama:
        return load(tokenizer, train_size, val_size, seed, seqlen)
    return load(tokenizer, train_size, val_size, seed, seqlen, test_only)


def test_ppl(
    model: Any, tokenizer: Any, datasets: Sequence[str] = ("wikitext2",), ppl_seqlen: int = 2048
) -> dict[str, float]:
    model.eval()
    perplexities = {}
    for name in datasets:
        if "redpajama" in name:
            raise UserError("redpajama has no evaluation text. Use wikitext2 or c4.")
        text = get_loaders(name, tokenizer, seqlen=ppl_seqlen, test_only=True)
        windows = as_windows(getattr(text, "input_ids", text), ppl_seqlen)
        perplexities[name] = perplexity_of_window_means(model, windows, model.device).item()
    return perplexities


def _train_and_validation(
    dataset: str, tokenizer: Any, train_size: int, val_size: int, seed: int, seqlen: int
) -> tuple[Pairs, Pairs]:
    random.seed(seed)
    ids, _ = _EFFICIENTQAT.draw(dataset, tokenizer, train_size, seqlen, seed, validation_samples=val_size)
    return as_pairs(ids[:train_size]), as_pairs(ids[train_size:])
