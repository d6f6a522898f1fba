"""Tokenizing beside one tokenizer call, datatrove and `datasets.map`: `python -m benchmarks.tokenizing [ROW ...]`.

Each contender is a process of its own. In the rows on one text the imports and the loading of the tokenizer are not
timed; in those on JSON Lines the whole command is, from an empty cache. The slow peers run once.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.measure import Cost, command, interleaved, row, timed
from benchmarks.texts import write_jsonl, write_text
from stages.util.ragged import Ragged

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
MODELS |= {"bert": "google-bert/bert-base-uncased"}
AIMS = {"text-gpt2": 20, "text-bert": 1, "jsonl-gpt2": 8, "jsonl-smollm2": 1.5}
CORES = len(os.sched_getaffinity(0))


def digest(ids: np.ndarray) -> str:
    return hashlib.sha256(np.asarray(ids, np.uint16)).hexdigest()


def one_text(side: str, model: str, path: str) -> None:
    """Print the seconds that the text took, and the digest of its ids."""
    from stages.tokens.loading import load_tokenizer
    from stages.tokens.tokenizer import as_tokenizer

    tokenizer, text, ids = load_tokenizer(model), Path(path).read_bytes().decode(), []
    if side == "ours":
        cost = timed(lambda: ids.append(as_tokenizer(tokenizer).encoder().encode(text)))
    else:
        cost = timed(lambda: ids.append(tokenizer(text, verbose=False).input_ids))
    print(cost.seconds, digest(ids[0]))


def with_datasets(model: str, path: str, out: str) -> None:
    """A process for each core."""
    from datasets import Features, List, Value, load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = load_dataset("json", data_files=path, split="train", cache_dir=out)
    tokens = rows.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False, verbose=False),
        batched=True,
        num_proc=CORES,
        remove_columns="text",
        features=Features(input_ids=List(Value("uint16"))),
    )
    print(json.dumps([file["filename"] for file in tokens.cache_files]))


def with_datatrove(backend: str, path: str, out: str) -> None:
    """One task, as one file allows; the tokenizer's threads use every core."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = JsonlReader(str(Path(path).parent), glob_pattern=Path(path).name)
    writer = DocumentTokenizer(out, tokenizer_name_or_path=backend, eos_token=None, shuffle_documents=False)
    LocalPipelineExecutor([reader, writer], logging_dir=f"{out}/logs").run()


def child(function: str, *arguments: object) -> Cost:
    script = f"import sys; from benchmarks.tokenizing import {function}; {function}(*sys.argv[1:])"
    return command([sys.executable, "-c", script, *arguments], Path(__file__).parents[1])


def text_row(name: str, aim: float, megabytes: float, folder: Path) -> None:
    path, digests = write_text(folder / "text.txt", megabytes), set()

    def run(side: str) -> Cost:
        cost = child("one_text", side, MODELS[name], path)
        seconds, result = cost.output.split()
        digests.add(result)
        return replace(cost, seconds=float(seconds))

    (ours,) = interleaved(lambda: run("ours"), rounds=3 if aim > 1 else 1)
    peer = run("peer")
    assert len(digests) == 1, "the ids differ"
    row(f"{megabytes:g} MB of text, {name}", "one tokenizer call", ours, peer, aim)


def jsonl_row(name: str, aim: float, megabytes: float, folder: Path) -> None:
    from datasets import Dataset

    from stages.tokens.frozen import freeze
    from stages.tokens.loading import load_tokenizer

    path, model = write_jsonl(folder / "train.jsonl", megabytes), MODELS[name]
    freeze(load_tokenizer(model)).save(
        folder
    )  # datatrove reads a backend, and must get the one that AutoTokenizer makes
    settings = ["dataset=files", f"dataset.path={path}", "dataset.documents=rows", "role=train", f"model={model}"]
    settings.append("rebuilt_tokenizer=true")  # as the peers have it
    words = [sys.executable, "-m", "stages.tokenize", *settings]
    (ours,) = interleaved(lambda: command(words, folder, LMSTAGES_HOME=tempfile.mkdtemp(dir=folder)))
    peers = {
        "datasets.map": child("with_datasets", model, path, folder / "datasets"),
        "datatrove": child("with_datatrove", folder / "backend.json", path, folder / "datatrove"),
    }

    columns = [Dataset.from_file(file).data["input_ids"] for file in json.loads(peers["datasets.map"].output)]
    results = [
        Ragged.open(Path(ours.output.splitlines()[-1]) / "data").values,
        np.concatenate([chunk.flatten() for column in columns for chunk in column.chunks]),
        np.fromfile(next((folder / "datatrove").glob("*.ds")), np.uint16),
    ]
    assert len(set(map(digest, results))) == 1, "the ids differ"
    faster, slower = sorted(peers, key=lambda peer: peers[peer].seconds)
    note = f"{slower}: {peers[slower].seconds:.3g} s"
    row(f"{megabytes:g} MB of JSON Lines to token files, {name}", faster, ours, peers[faster], aim, note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(AIMS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny inputs, to check that the benchmark runs")
    options = parser.parse_args()
    for key in options.rows or AIMS:
        aim, (kind, name) = AIMS[key], key.split("-")
        measure, megabytes = (text_row, 50) if kind == "text" else (jsonl_row, 200)
        with tempfile.TemporaryDirectory() as folder:
            measure(name, aim, 1 if options.quick else megabytes, Path(folder))


if __name__ == "__main__":
    main()
