"""The loaders of `optimum.gptq.data`."""

from typing import Any

import torch

from stages.compat.aqlm import set_seed
from stages.compat.common import Repository, as_rows, with_mask
from stages.messages import UserError

Examples = list[dict[str, torch.Tensor]]

_OPTIMUM = Repository("optimum", loads_slow=False)


def get_wikitext2(tokenizer: Any, seqlen: int, nsamples: int, split: str = "train") -> Examples:
    return _examples("wikitext2", tokenizer, seqlen, nsamples, split, validation_split="test")


def get_c4(tokenizer: Any, seqlen: int, nsamples: int, split: str = "train") -> Examples:
    return _examples("c4", tokenizer, seqlen, nsamples, split, validation_split="validation")


def get_c4_new(tokenizer: Any, seqlen: int, nsamples: int, split: str = "train") -> Examples:
    return get_c4(tokenizer, seqlen, nsamples, split)


def get_dataset(
    dataset_name: str, tokenizer: Any, nsamples: int = 128, seqlen: int = 2048, seed: int = 0, split: str = "train"
) -> Examples:
    """`[1, seqlen]` ids with their masks. It seeds Python, NumPy and torch."""
    loaders = {"wikitext2": get_wikitext2, "c4": get_c4, "c4-new": get_c4_new}
    if dataset_name not in loaders:
        raise UserError(f"optimum has no dataset {dataset_name!r}. Use one of {', '.join(loaders)}.")
    set_seed(seed)
    return loaders[dataset_name](tokenizer, seqlen, nsamples, split)


def _examples(name: str, tokenizer: Any, seqlen: int, nsamples: int, split: str, validation_split: str) -> Examples:
    if split not in ("train", "validation"):
        raise UserError(f"split is {split!r}; choose from train, validation.")
    dataset = {"name": name, "split": "train" if split == "train" else validation_split}
    return list(map(with_mask, as_rows(_OPTIMUM.draw(dataset, tokenizer, nsamples, seqlen)[0])))
