"""`get_loaders` and `get_auto_dataset` beside the originals' method, with GPT-2's tokenizer.

Each side starts in a new process with empty caches and its imports done. The originals read the parquet or JSON files
that the hub would have sent, and keep the caches that `datasets` gives them. No download is timed.
"""

import argparse
import gzip
import hashlib
import json
import os
import random
import resource
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from datasets import load_dataset
from pyarrow import parquet, table
from transformers import AutoTokenizer, GPT2Tokenizer  # noqa: F401  (transformers imports a class on first use)

from benchmarks import texts
from benchmarks.measure import CORPORA, Cost, command, interleaved, row
from stages.compat import aqlm, mistral
from stages.corpus.detokenizers import DETOKENIZERS

GPT2 = "openai-community/gpt2"
C4 = "c4/c4-train.00000-of-01024.json.gz"
C4_DOCUMENTS = 356_317
SPLITS = {"train": "train", "validation": "valid", "test": "test"}
PROCESSES = os.cpu_count()


def original_get_loaders(data, name, seed, seqlen=2048):
    random.seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(GPT2, use_fast=False)
    if name == "c4":
        rows = load_dataset("json", data_files=str(data / C4), split="train")
    else:
        rows = load_dataset("parquet", data_files=str(data / "train.parquet"), split="train")
        ids = tokenizer((" " if name == "ptb_new" else "\n\n").join(rows["text"]), return_tensors="pt").input_ids
    pairs = []
    while len(pairs) < 128:
        if name == "c4":
            ids = tokenizer(rows[random.randint(0, len(rows) - 1)]["text"], return_tensors="pt").input_ids
        if ids.shape[1] >= seqlen:
            start = random.randint(0, ids.shape[1] - seqlen - 1)
            inputs = ids[:, start : start + seqlen]
            target = inputs.clone()
            target[:, :-1] = -100
            pairs.append((inputs, target))
    return pairs


def original_get_auto_dataset(data, tokenizer, seqlen, stride):
    def group(batch):
        joined = {name: sum(rows, []) for name, rows in batch.items()}
        starts = range(0, len(joined["input_ids"]) - seqlen + 1, stride)
        result = {name: [values[start : start + seqlen] for start in starts] for name, values in joined.items()}
        overlaps = [seqlen - stride if start else 0 for start in starts]
        return result | {"labels": [[-100] * n + ids[n:] for n, ids in zip(overlaps, result["input_ids"], strict=True)]}

    def cache(step):
        return {"cache_file_names": {split: str(data / f"{split}-{step}.arrow") for split in SPLITS}}

    files = {split: str(data / f"{split}.parquet") for split in SPLITS}
    rows = load_dataset("parquet", data_files=files, keep_in_memory=True)
    rows = rows.map(lambda row: {"text": DETOKENIZERS["wikitext"](row["text"])}, num_proc=PROCESSES, **cache("text"))
    rows = rows.map(lambda batch: tokenizer(batch["text"]), batched=True, remove_columns="text", **cache("tokens"))
    return rows.map(group, batched=True, num_proc=PROCESSES, **cache(f"{seqlen}-{stride}"))


def work(side, data, name, calls):
    """In the child: print the seconds that each call takes, the peak memory so far, and a digest of its result."""
    if name == "auto":
        tokenizer = AutoTokenizer.from_pretrained(GPT2)
        theirs = partial(original_get_auto_dataset, data, tokenizer)

        def ours(seqlen, stride):
            paths = {"preprocessed": data}
            return mistral.get_auto_dataset(
                tokenizer, paths, "wikitext", "wikitext-2-v1", 0.1, seqlen, PROCESSES, stride
            )
    else:
        theirs = partial(original_get_loaders, data, name)
        ours = partial(aqlm.get_loaders, name, 128, model_path=GPT2)
    done = []
    for arguments in calls:
        start = time.perf_counter()
        result = (theirs if side == "theirs" else ours)(*arguments)
        done.append((time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, result))
    for seconds, megabytes, result in done:
        print(json.dumps([seconds, megabytes, digest(result)]))


def digest(result):
    if isinstance(result, list):
        return hashlib.sha256(torch.stack([torch.cat(pair) for pair in result]).numpy().tobytes()).hexdigest()
    columns = (result[split].data[name] for split in SPLITS for name in ("input_ids", "attention_mask", "labels"))
    hashed = hashlib.sha256()
    for chunk in (chunk for column in columns for chunk in column.chunks):
        hashed.update(chunk.flatten().to_numpy().astype(np.int32))
    return hashed.hexdigest()


def run(side, data, name, *calls):
    """Each call's cost in one new process, whose caches lie in `data`. The output is the result's digest."""
    environment = {"LMSTAGES_DATA": data, "LMSTAGES_HOME": data / "home", "HF_DATASETS_CACHE": data / "datasets"}
    arguments = [sys.executable, "-m", "benchmarks.loaders", "--child", json.dumps([side, str(data), name, calls])]
    cost = command(arguments, HF_HUB_OFFLINE=1, DVC_SITE_CACHE_DIR=data / "dvc", **environment)
    return [Cost(*json.loads(line)) for line in cost.output.splitlines()]


def compare(title, ours, theirs, aim):
    if ours.output != theirs.output:
        raise RuntimeError(f"{title}: the results differ")
    row(title, "the original's method", ours, theirs, aim)


def copy_lines(source, data, name, split, quick):
    """Lay the file out for us, and its rows as the hub's parquet for the original."""
    with (CORPORA / source).open(encoding="utf-8") as file:
        lines = list(file)[: 500 if quick else None]
    (data / name).parent.mkdir(exist_ok=True)
    (data / name).write_text("".join(lines), "utf-8")
    rows = [line.strip() if name.startswith("ptb") or line.isspace() else line for line in lines]
    parquet.write_table(table({"text": rows}), data / f"{split}.parquet")


def calibration(title, data, name, cold_aim, warm_aim):
    their_first, their_next = run("theirs", data, name, [0], [1])
    first, reseeded = run("ours", data, name, [0], [1])
    (cached,) = run("ours", data, name, [1])
    compare(f"{title}, empty cache", first, their_first, cold_aim)
    compare(f"{title}, a new seed in the same process", reseeded, their_next, warm_aim)
    compare(f"{title}, from the cache in a new process", cached, their_next, warm_aim)


def ptb(data, quick):
    copy_lines("ptb/ptb.train.txt", data, "ptb/ptb.train.txt", "train", quick)
    calibration('`get_loaders("ptb_new")`', data, "ptb_new", 2, 100)


def wikitext(data, quick):
    copy_lines("wikitext-2/wiki.train.tokens", data, "wikitext-2-raw/wiki.train.raw", "train", quick)
    calibration("Calibration set from 10 MB of text", data, "wikitext2", 5, 300)


def c4(data, quick):
    """The shard repeats a slice of 1,000 documents, so we tokenize fewer distinct words than a real one has."""
    lines = (CORPORA / "c4/c4-train.00000-of-01024.head1000.jsonl").read_bytes().splitlines(keepends=True)
    copies, rest = divmod(2500 if quick else C4_DOCUMENTS, len(lines))
    (data / C4).parent.mkdir()
    (data / C4).write_bytes(gzip.compress(b"".join(lines)) * copies + gzip.compress(b"".join(lines[:rest])))

    def cold(side, with_tokenizer=False):
        for cache in ("home", "datasets"):
            shutil.rmtree(data / cache, ignore_errors=True)
        if with_tokenizer:
            command([sys.executable, "-m", "stages.tokenizer", f"model={GPT2}"], LMSTAGES_HOME=data / "home")
        return run(side, data, "c4", [0])[0]

    theirs, ours, second = interleaved(partial(cold, "theirs"), partial(cold, "ours"), partial(cold, "ours", True))
    compare("A draw from a C4-sized shard (a slice, repeated), empty cache", ours, theirs, 2)
    compare("The same with only the tokenizer in the cache", second, theirs, 2)


def copy_wikitext(data, quick):
    for split, word in SPLITS.items():
        copy_lines(f"wikitext-2/wiki.{word}.tokens", data, f"wikitext-2/wiki.{word}.tokens", split, quick)


def auto(data, quick):
    copy_wikitext(data, quick)
    theirs, ours = (run(side, data, "auto", [1024, 1024], [512, 512], [1024, 512]) for side in ("theirs", "ours"))
    cases = ("empty cache", "a new length", "a new stride")
    for case, *sides in zip(cases, ours, theirs, (3, 50, 50), strict=True):
        compare(f"`get_auto_dataset` on WikiText-2, {case}", *sides)


def memory(data, quick):
    costs = []
    for megabytes in (0.1, 1) if quick else (10, 100):
        (folder := data / str(megabytes)).mkdir()
        copy_wikitext(folder, quick=True)
        texts.write_text(folder / "wikitext-2/wiki.train.tokens", megabytes)
        costs += run("ours", folder, "auto", [1024, 1024])
    small, large = costs
    cells = [f"{cost.seconds:.3g} s, {cost.megabytes:.0f} MB" for cost in (large, small)]
    ratio = large.megabytes / small.megabytes
    title = "`get_auto_dataset` on 100 MB of text: peak memory | the same on 10 MB"
    print(f"| {title} | {' | '.join(cells)} | {ratio:.2f}× the memory | flat | imports included |", flush=True)


ROWS = {function.__name__: function for function in (ptb, wikitext, c4, auto, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny inputs, to see that it runs")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        side, data, name, calls = arguments.child
        work(side, Path(data), name, calls)
        return
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    AutoTokenizer.from_pretrained(GPT2)  # into the hub's cache, as the children are offline
    for name in arguments.rows or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            ROWS[name](Path(folder), arguments.quick)


if __name__ == "__main__":
    main()
