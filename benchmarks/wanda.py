"""Wanda's `get_loaders("wikitext2")` with Mistral's slow tokenizer, beside the original's method.

This needs transformers 4: `make bench` runs it in the environment that `make test-oldest` leaves. Each side starts in a
new process, with its imports done and its tokenizer loaded. The train text is WikiText-2's, with rare words as <unk>.
"""

import hashlib
import json
import random
import resource
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from datasets import load_dataset
from transformers import AutoTokenizer

from benchmarks.loaders import compare, copy_lines
from benchmarks.measure import CORPORA, Cost, command, interleaved
from stages.compat import wanda
from stages.util.libraries import has_slow_tokenizers

TOKENIZER = CORPORA.parent / "tokenizers/mistral-7b-v0.1"
SEQLEN = 2048


def original_get_loaders(data, tokenizer):
    train, test = (load_dataset("parquet", data_files=f"{data}/{name}.parquet")["train"] for name in ("train", "test"))
    ids = tokenizer(" ".join(train["text"]), return_tensors="pt").input_ids
    testenc = tokenizer("\n\n".join(test["text"]), return_tensors="pt")
    random.seed(0)
    pairs = []
    for start in (random.randint(0, ids.shape[1] - SEQLEN - 1) for _ in range(128)):
        target = ids[:, start : start + SEQLEN].clone()
        target[:, :-1] = -100
        pairs.append((ids[:, start : start + SEQLEN], target))
    return pairs, testenc


def work(side, data, tokenizer_folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, use_fast=False)
    start = time.perf_counter()
    if side == "theirs":
        pairs, testenc = original_get_loaders(data, tokenizer)
    else:
        pairs, testenc = wanda.get_loaders("wikitext2", tokenizer=tokenizer)
    seconds = time.perf_counter() - start
    ids = torch.cat([*(part for pair in pairs for part in pair), testenc.input_ids], 1)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([seconds, megabytes, hashlib.sha256(ids.numpy().tobytes()).hexdigest()]))


def run(side, data, cold):
    if cold:
        shutil.rmtree(data / ("home" if side == "ours" else "datasets"), ignore_errors=True)
    environment = {"LMSTAGES_DATA": data, "LMSTAGES_HOME": data / "home", "HF_DATASETS_CACHE": data / "datasets"}
    arguments = [sys.executable, "-m", "benchmarks.wanda", side, data, TOKENIZER]
    return Cost(*json.loads(command(arguments, HF_HUB_OFFLINE=1, HF_DATASETS_OFFLINE=1, **environment).output))


def main():
    if not has_slow_tokenizers():
        sys.exit("This benchmark needs transformers 4. Run it with .venv-oldest/bin/python, after `make test-oldest`.")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        copy_lines("wikitext-2/wiki.train.tokens", data, "wikitext-2-raw/wiki.train.raw", "train", quick=False)
        copy_lines("wikitext-2-raw/wiki.test.raw", data, "wikitext-2-raw/wiki.test.raw", "test", quick=False)
        title = 'Wanda\'s `get_loaders("wikitext2")`, slow Mistral tokenizer'
        for case, cold, aim in (("empty cache", True, 10), ("from the cache in a new process", False, 500)):
            theirs, ours = interleaved(partial(run, "theirs", data, cold), partial(run, "ours", data, cold))
            compare(f"{title}, {case}", ours, theirs, aim)


if __name__ == "__main__":
    if sys.argv[1:]:
        work(*sys.argv[1:])
    else:
        main()
