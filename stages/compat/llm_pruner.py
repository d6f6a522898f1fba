"""LLM-Pruner's `ppl_dataset.py`, `example_samples.py` and `evaluator/ppl.py`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from stages.compat import loader_data
from stages.compat.common import Repository, by_substring
from stages.compat.losses import token_losses, with_progress
from stages.messages import UserError

_LLM_PRUNER = Repository("llm_pruner")
_EVALUATED = {"ptb": "ptb", "wikitext2": "wikitext2"}  # in the original, the later test wins


def get_loaders(name: str, tokenizer: Any, seq_len: int = 2048, batch_size: int = 8) -> tuple[Any, DataLoader[Any]]:
    """The train split's rows as a `datasets.Dataset`, and batches of the evaluation text's windows."""
    from datasets import Dataset

    dataset = by_substring(name, _EVALUATED)
    rows = loader_data.documents({"name": dataset, "documents": "rows"})
    train = Dataset.from_dict({"sentence" if dataset == "ptb" else "text": list(map(rows.text, range(len(rows))))})
    return train, _LLM_PRUNER.window_batches(dataset, tokenizer, seq_len, batch_size)


def get_examples(dataset: str, tokenizer: Any, n_samples: int, seq_len: int = 128) -> torch.Tensor:
    """`[n_samples, seq_len]` ids, each from another row. The caller seeds `random`."""
    if dataset not in ("c4", "bookcorpus"):
        raise UserError(f"LLM-Pruner has no examples from {dataset!r}. Use c4 or bookcorpus.")
    return torch.from_numpy(_LLM_PRUNER.draw(dataset, tokenizer, n_samples, seq_len)[0])


def get_c4(tokenizer: Any, n_samples: int, seq_len: int) -> torch.Tensor:
    return get_examples("c4", tokenizer, n_samples, seq_len)


def get_bookcorpus(tokenizer: Any, n_samples: int, seq_len: int) -> torch.Tensor:
    return get_examples("bookcorpus", tokenizer, n_samples, seq_len)


def PPLMetric(
    model: Any, tokenizer: Any, datasets: Iterable[str], seq_len: int = 128, batch_size: int = 4, device: Any = "cuda"
) -> dict[str, float]:
    perplexities = {}
    for name in datasets:
        batches = _LLM_PRUNER.window_batches(by_substring(name, _EVALUATED), tokenizer, seq_len, batch_size)
        losses = [token_losses(model, batch.to(device)) for batch in with_progress(batches)]
        perplexities[name] = torch.cat(losses).mean().double().exp().item()
    return perplexities
