"""QuaRot's `data_utils.py`, and the perplexity of its `eval_utils.py`."""

import logging
import random
from typing import Any

import torch

from stages.compat.common import Repository, TokenizerWrapper, as_windows, by_substring, loaded_with
from stages.compat.losses import one_layer_at_a_time, token_losses, with_progress
from stages.messages import UserError

_QUAROT = Repository("quarot")


def get_wikitext2(nsamples: int, seed: int, seqlen: int, model: Any, hf_token: Any, eval_mode: bool = False) -> Any:
    return _load("wikitext2", nsamples, seed, seqlen, loaded_with(model, token=hf_token), eval_mode)


def get_ptb_new(nsamples: int, seed: int, seqlen: int, model: Any, hf_token: Any, eval_mode: bool = False) -> Any:
    return _load("ptb_new", nsamples, seed, seqlen, loaded_with(model, token=hf_token), eval_mode)


def get_c4_new(nsamples: int, seed: int, seqlen: int, model: Any, hf_token: Any = None, eval_mode: bool = False) -> Any:
    data = _load("c4_new", nsamples, seed, seqlen, loaded_with(model, token=hf_token), eval_mode)
    return TokenizerWrapper(data.input_ids) if eval_mode else data


def get_loaders(
    name: str,
    nsamples: int = 128,
    seed: int = 0,
    seqlen: int = 2048,
    model: Any = "",
    hf_token: Any = None,
    eval_mode: bool = False,
) -> Any:
    """`(input, target)` pairs or, with `eval_mode`, an object whose `input_ids` are `[1, N]`."""
    load = by_substring(name, {"wikitext2": get_wikitext2, "ptb": get_ptb_new, "c4": get_c4_new})
    return load(nsamples, seed, seqlen, model, hf_token, eval_mode)


def evaluator(model: Any, testenc: Any, dev: Any, args: Any) -> float:
    """The perplexity in windows of `model.seqlen`, `args.bsz` at a time, with one block on `dev` at once."""
    if getattr(args, "capture_layer_io", False):
        raise UserError("capture_layer_io is no part of measuring perplexity. Use the repository's evaluator for it.")
    model.eval()
    batches = as_windows(testenc.input_ids, model.seqlen).split(args.bsz)
    with one_layer_at_a_time(model, dev):
        means = [token_losses(model, batch.to(dev)).float().mean(1) for batch in with_progress(batches)]
    perplexity = torch.cat(means).mean().exp().item()
    # The script shows its perplexity only through this line, in the log that it has set up.
    logging.info(f"{getattr(args, 'eval_dataset', 'wikitext2').upper()} PPL: {perplexity:.3f}")
    return perplexity


def _load(dataset: str, nsamples: int, seed: int, seqlen: int, tokenizer: Any, eval_mode: bool) -> Any:
    if eval_mode:
        return _QUAROT.encoding(dataset, tokenizer, seqlen)
    random.seed(seed)
    return _QUAROT.pairs(dataset, tokenizer, nsamples, seqlen)
