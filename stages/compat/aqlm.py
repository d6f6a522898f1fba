"""AQLM's `datautils.py`. Like it, these functions draw from the global `random`."""

import os
import pickle
import random
from typing import Any

import numpy as np
import torch

from stages.compat.common import Repository, as_rows, loaded_with
from stages.messages import UserError, say

_AQLM = Repository("aqlm")


def set_seed(seed: int | None) -> None:
    """Seed Python, NumPy and torch; with None, from the system's entropy."""
    random.seed(seed)
    np.random.seed(seed)
    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(seed)


def get_red_pajama(nsamples: int, seqlen: int, tokenizer: Any, eval_mode: bool = False) -> list[torch.Tensor]:
    if eval_mode:
        raise UserError("pajama has only a train split. Evaluate on wikitext2, ptb or c4.")
    return as_rows(_AQLM.draw("pajama", tokenizer, nsamples, seqlen)[0])


def get_wikitext2(nsamples: int, seqlen: int, tokenizer: Any, eval_mode: bool = False) -> Any:
    if not eval_mode:
        return _AQLM.pairs("wikitext2", tokenizer, nsamples, seqlen)
    return _AQLM.encoding("wikitext2", tokenizer, seqlen)


def get_ptb(nsamples: int, seqlen: int, tokenizer: Any, eval_mode: bool = False) -> Any:
    if not eval_mode:
        return _AQLM.pairs("ptb", tokenizer, nsamples, seqlen)
    return _AQLM.encoding("ptb", tokenizer, seqlen)


def get_ptb_new(nsamples: int, seqlen: int, tokenizer: Any, eval_mode: bool = False) -> Any:
    if not eval_mode:
        return _AQLM.pairs("ptb_new", tokenizer, nsamples, seqlen)
    return _AQLM.encoding("ptb_new", tokenizer, seqlen)


def get_c4(nsamples: int, seqlen: int, tokenizer: Any, eval_mode: bool = False) -> Any:
    if not eval_mode:
        return _AQLM.pairs("c4", tokenizer, nsamples, seqlen)
    return _AQLM.c4_spans(tokenizer, seqlen)


def get_c4_new(nsamples: int, seqlen: int, tokenizer: Any, eval_mode: bool = False) -> Any:
    if not eval_mode:
        return _AQLM.pairs("c4_new", tokenizer, nsamples, seqlen)
    return _AQLM.evaluation_ids("c4_new", tokenizer, seqlen)


LOADERS = {
    "wikitext2": get_wikitext2,
    "ptb": get_ptb,
    "ptb_new": get_ptb_new,
    "c4": get_c4,
    "c4_new": get_c4_new,
    "pajama": get_red_pajama,
}


def get_loaders(
    name: str,
    nsamples: int = 128,
    seed: int | None = 0,
    seqlen: int = 2048,
    eval_mode: bool = False,
    model_path: Any = None,
    *,
    trust_remote_code: bool = False,
) -> Any:
    """Calibration `(input, target)` pairs of `[1, seqlen]` tensors, or with `eval_mode` the `[1, N]` evaluation ids.

    `name` is a dataset (pajama gives bare inputs), a file of saved tensors, or "none". `model_path` is a hub id, a
    folder or a tokenizer.
    """
    set_seed(seed)
    name = os.fspath(name)
    if name.lower() == "none":
        say("No dataset is loaded, which suits only methods that need no calibration.")
        return None
    if os.path.isfile(name):
        return _saved(name)[:nsamples]
    if name.lower() not in LOADERS:
        raise UserError(f"{name!r} is neither a file nor a dataset. Use one of {', '.join(LOADERS)} or none.")
    tokenizer = tokenizer_argument(model_path, trust_remote_code)
    data = LOADERS[name.lower()](nsamples, seqlen, tokenizer, eval_mode)
    return getattr(data, "input_ids", data)


def tokenizer_argument(model: Any, trust_remote_code: bool) -> Any:
    return loaded_with(model, trust_remote_code=trust_remote_code)


def _saved(path: str) -> Any:
    try:
        data = torch.load(path, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} cannot be loaded as plain tensors, and no other object is unpickled. Save a list of tensors with "
            "torch.save, or calibrate on a text file with dataset=files."
        ) from error
    if not isinstance(data, list | tuple | torch.Tensor):
        raise UserError(f"{path} holds a {type(data).__name__}. Save a tensor or a list of tensors.")
    return data
