"""SVD-LLM's `data_utils.py`, and the perplexity of its `evaluater.py`."""

import random
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from stages.compat import gptq
from stages.compat.common import Pairs, Repository, by_substring, with_mask
from stages.compat.losses import token_losses, with_progress
from stages.messages import UserError, warn

_SVD_LLM = Repository("svd_llm")
_DATASETS = ("ptb", "c4", "wikitext2")


def get_calib_train_data(
    name: str,
    tokenizer: Any,
    nsamples: int,
    seqlen: int = 2048,
    seed: int = 3,
    batch_size: int = 1,
    dataset_cache_dir: Any = None,
) -> list[dict[str, torch.Tensor]]:
    """Batches of `input_ids` and `attention_mask`. `dataset_cache_dir` is not used, and no cache/ folder is written."""
    if name not in _DATASETS:
        raise UserError(f"SVD-LLM has no dataset {name!r}. Use one of {', '.join(_DATASETS)}.")
    random.seed(seed)
    ids, counts = _SVD_LLM.draw(name, tokenizer, nsamples, seqlen)
    # A batch is returned only once a later draw, whose number is a multiple of `batch_size`, has opened the next one.
    kept = sorted(set(range(nsamples + 1)) - set(counts["lost_draws"]))
    openings = [place for place, draw in enumerate(kept) if place and draw % batch_size == 0]
    return list(map(with_mask, torch.from_numpy(ids).tensor_split(openings)[:-1]))


def get_test_data(name: str, tokenizer: Any, seq_len: int = 2048, batch_size: int = 4) -> DataLoader[Any]:
    dataset = by_substring(name, {dataset: dataset for dataset in _DATASETS})
    return _SVD_LLM.window_batches(dataset, tokenizer, seq_len, batch_size)


def get_loaders(
    name: str, nsamples: int = 128, seed: int = 0, seqlen: int = 2048, tokenizer: Any = None
) -> tuple[Pairs, Any]:
    return gptq.get_loaders(name, nsamples, seed, seqlen, tokenizer)


def ppl_eval(
    model: Any,
    tokenizer: Any,
    datasets: Iterable[str] = ("wikitext2", "ptb", "c4"),
    model_seq_len: int = 2048,
    batch_size: int = 32,
    device: Any = "cuda",
) -> dict[str, float]:
    """Prints the perplexities, as the original does, and also returns them."""
    model.to(device).eval()
    perplexities = {}
    for name in datasets:
        batches = get_test_data(name, tokenizer, model_seq_len, batch_size)
        every = [token_losses(model, batch.to(device), only_if_finite=True) for batch in with_progress(batches)]
        losses = [batch for batch in every if len(batch)]
        if not losses:
            raise UserError(f"Every batch of {name} has a logit that is not finite, so there is no perplexity.")
        if len(losses) < len(every):
            warn(f"The perplexity of {name} leaves out {len(every) - len(losses)} batches whose logits overflow.")
        perplexities[name] = torch.cat(losses).mean().double().exp().item()
    print(f"PPL after pruning: {perplexities}")
    return perplexities
