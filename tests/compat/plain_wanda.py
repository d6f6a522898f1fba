"""Wanda's WikiText-2 loader and perplexity, written from their rules, on the files in LMSTAGES_DATA."""

import os
import random
from pathlib import Path

import torch


def rows(split):
    lines = Path(os.environ["LMSTAGES_DATA"], f"wikitext-2-raw/wiki.{split}.raw").read_text("utf-8").splitlines(True)
    return [line if line.strip() else "" for line in lines]


def get_loaders(name, nsamples=128, seed=0, seqlen=2048, tokenizer=None):
    ids = tokenizer(" ".join(rows("train")), return_tensors="pt").input_ids
    random.seed(seed)
    starts = [random.randint(0, ids.shape[1] - seqlen - 1) for _ in range(nsamples)]
    return [(ids[:, start : start + seqlen], None) for start in starts], None


@torch.no_grad()
def eval_ppl(args, model, tokenizer, device):
    ids = tokenizer("\n\n".join(rows("test")), return_tensors="pt").input_ids
    windows = [window for window in ids.split(model.seqlen, 1) if window.shape[1] == model.seqlen]
    return torch.stack([model(window, labels=window).loss for window in windows]).mean().exp().item()
