"""OmniQuant's `datautils.py`: GPTQ's loaders with C4's evaluation text as a bare tensor, and two more."""

import random
from typing import Any

import torch

from stages.compat import gptq
from stages.compat.common import Pairs, Repository, by_substring, set_seed
from stages.compat.gptq import get_ptb, get_ptb_new, get_wikitext2

__all__ = ["get_c4", "get_c4_new", "get_loaders", "get_pile", "get_ptb", "get_ptb_new", "get_wikitext2", "set_seed"]


def get_pile(nsamples: int, seed: int, seqlen: int, model: Any) -> tuple[Pairs, None]:
    random.seed(seed)
    return Repository("omniquant").pairs("pile_val", model, nsamples, seqlen), None


def get_c4(nsamples: int, seed: int, seqlen: int, model: Any) -> tuple[Pairs, torch.Tensor]:
    pairs, encoding = gptq.get_c4(nsamples, seed, seqlen, model)
    return pairs, encoding.input_ids


def get_c4_new(nsamples: int, seed: int, seqlen: int, model: Any) -> tuple[Pairs, torch.Tensor]:
    pairs, encoding = gptq.get_c4_new(nsamples, seed, seqlen, model)
    return pairs, encoding.input_ids


def get_loaders(
    name: str, nsamples: int = 128, seed: int = 0, seqlen: int = 2048, model: Any = ""
) -> tuple[Pairs, Any]:
    loaders: dict[str, Any] = {"wikitext2": get_wikitext2, "pile": get_pile, "ptb-new": get_ptb_new, "ptb": get_ptb}
    loaders |= {"c4-new": get_c4_new, "c4": get_c4, "mix": _get_mix}
    return by_substring(name, loaders)(nsamples, seed, seqlen, model)


def _get_mix(nsamples: int, seed: int, seqlen: int, model: Any) -> tuple[Pairs, None]:
    parts = [load(nsamples // 3, seed, seqlen, model)[0] for load in (get_wikitext2, get_ptb, get_c4)]
    return [pair for part in parts for pair in part], None
