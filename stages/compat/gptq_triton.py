"""GPTQ-triton's `datautils.py`: bare `[1, seqlen]` inputs, drawn with a generator of their own."""

import random
from typing import Any

import torch

from stages.compat import loader_data
from stages.compat.common import as_rows
from stages.messages import UserError

DATASETS = {"wikitext-2": "wikitext2", "ptb": "ptb", "ptb-new": "ptb_new", "c4": "c4"}


def get_dataset(dataset_name: str, tokenizer: Any, nsamples: int, seed: int, seqlen: int) -> list[torch.Tensor]:
    if dataset_name not in DATASETS:
        raise UserError(f"Unknown dataset {dataset_name}. Use one of {', '.join(DATASETS)}.")
    return _draw(DATASETS[dataset_name], nsamples, seed, seqlen, tokenizer)


def get_wikitext2(nsamples: int, seed: int, seqlen: int, tokenizer: Any, jointext: str = "\n\n") -> list[torch.Tensor]:
    return _draw({"name": "wikitext2", "separator": jointext}, nsamples, seed, seqlen, tokenizer)


def get_ptb(nsamples: int, seed: int, seqlen: int, tokenizer: Any, jointext: str) -> list[torch.Tensor]:
    return _draw({"name": "ptb", "separator": jointext}, nsamples, seed, seqlen, tokenizer)


def get_c4(nsamples: int, seed: int, seqlen: int, tokenizer: Any) -> list[torch.Tensor]:
    return _draw("c4", nsamples, seed, seqlen, tokenizer)


def _draw(dataset: Any, nsamples: int, seed: int, seqlen: int, tokenizer: Any) -> list[torch.Tensor]:
    return as_rows(loader_data.draw(dataset, tokenizer, nsamples, seqlen, random.Random(seed)))
