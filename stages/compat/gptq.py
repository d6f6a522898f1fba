"""GPTQ's `datautils.py`, whose loaders return a calibration set and the evaluation text from one call."""

import random
from typing import Any

from stages.compat.aqlm import set_seed
from stages.compat.common import Pairs, Repository, as_encoding, by_substring, loaded_with

__all__ = ["get_c4", "get_c4_new", "get_loaders", "get_ptb", "get_ptb_new", "get_wikitext2", "set_seed"]

_GPTQ = Repository("gptq")


def get_wikitext2(nsamples: int, seed: int | None, seqlen: int, model: Any) -> tuple[Pairs, Any]:
    return _GPTQ.pairs_and_encoding("wikitext2", model, nsamples, seed, seqlen)


def get_ptb(nsamples: int, seed: int | None, seqlen: int, model: Any) -> tuple[Pairs, Any]:
    return _GPTQ.pairs_and_encoding("ptb", model, nsamples, seed, seqlen)


def get_ptb_new(nsamples: int, seed: int | None, seqlen: int, model: Any) -> tuple[Pairs, Any]:
    return _GPTQ.pairs_and_encoding("ptb_new", model, nsamples, seed, seqlen)


def get_c4(nsamples: int, seed: int | None, seqlen: int, model: Any) -> tuple[Pairs, Any]:
    random.seed(seed)
    return _GPTQ.pairs("c4", model, nsamples, seqlen), as_encoding(_GPTQ.c4_spans(model, seqlen))


def get_c4_new(nsamples: int, seed: int | None, seqlen: int, model: Any) -> tuple[Pairs, Any]:
    return _GPTQ.pairs_and_encoding("c4_new", model, nsamples, seed, seqlen)


def get_loaders(
    name: str,
    nsamples: int = 128,
    seed: int | None = 0,
    seqlen: int = 2048,
    model: Any = "",
    *,
    trust_remote_code: bool = False,
) -> tuple[Pairs, Any]:
    """`(trainloader, testenc)`: `(input, target)` pairs, and an encoding whose `input_ids` are `[1, N]`."""
    loaders = {"wikitext2": get_wikitext2, "ptb-new": get_ptb_new, "ptb": get_ptb, "c4-new": get_c4_new, "c4": get_c4}
    load = by_substring(name, loaders)
    return load(nsamples, seed, seqlen, loaded_with(model, trust_remote_code=trust_remote_code))
