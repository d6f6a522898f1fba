"""The records of expected/recipes.json: what fourteen repositories' own loaders returned."""

import gzip
import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.conftest import SHARED

FILE = SHARED / "expected/recipes.json"
RECORDS = json.loads(FILE.read_text())["calls"] if FILE.exists() else []
RECIPES = {"llm-awq": "awq"}


def recipe_of(record):
    name = record["repository"].partition("/")[2]
    return RECIPES.get(name, name.lower().replace("-", "_"))


def parameters(records):
    def name(record):
        arguments = "-".join(map(str, record["arguments"].values()))
        return f"{recipe_of(record)}-{record['function']}-{arguments}-{record['tokenizer'].rpartition('/')[2]}"

    # With no records, one test is left to be skipped for the lack of ../shared.
    return [pytest.param(record, id=name(record)) for record in records] or [None]


def write_stand_ins(root):
    """A folder for LMSTAGES_DATA with the files that the records were made from, and the two Mistral tokenizers."""
    corpora = SHARED / "corpora"
    c4 = (corpora / "c4/c4-train.00000-of-01024.head1000.jsonl").read_bytes()
    files = {
        "wikitext-2-raw/wiki.train.raw": (corpora / "wikitext-2-raw/wiki.train.head.raw").read_bytes(),
        "wikitext-2-raw/wiki.test.raw": (corpora / "wikitext-2-raw/wiki.test.raw").read_bytes(),
        "c4/c4-train.00000-of-01024.json.gz": gzip.compress(c4, 1),
        "c4/c4-validation.00000-of-00008.json.gz": gzip.compress(c4, 1),
        "pile-val/rows.jsonl": c4,
        "pile-10k/rows.jsonl": c4,
        "ultrachat/oasst.jsonl": (corpora / "chat/oasst.messages.jsonl").read_bytes(),
    }
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)
    shutil.copytree(corpora / "ptb", root / "ptb")
    for name, legacy in (("mistral", False), ("llama", True)):
        shutil.copytree(SHARED / "tokenizers/mistral-7b-v0.1", root / name, copy_function=shutil.copyfile)
        config = json.loads((root / name / "tokenizer_config.json").read_text())
        (root / name / "tokenizer_config.json").write_text(json.dumps(config | {"legacy": legacy}))


def tokenizer_name(record):
    """Relative to the stand-ins' folder, since SVD-LLM looks for words in it."""
    return {"mistral": "mistral", "mistral-legacy": "llama"}.get(record["tokenizer"], record["tokenizer"])


def skip_unless_loadable(record):
    is_fast = record["tokenizer_class"] == "LlamaTokenizerFast"
    if is_fast and transformers.__version__.startswith("4.38"):
        pytest.skip("the tokenizers library that goes with transformers 4.38 cannot read Mistral's tokenizer.json")


def summary(rows):
    """A part of a record, from a row of ids for each sample."""
    rows = [np.asarray(row, "<i8").ravel() for row in rows]
    ids, lengths = np.concatenate(rows), [len(row) for row in rows]
    size = {"shape": [len(rows), lengths[0]]} if len(set(lengths)) == 1 else {"lengths": lengths}
    return size | {"head": ids[:6].tolist(), "sha256_16": hashlib.sha256(ids.tobytes()).hexdigest()[:16]}


def rows_of(value):
    """The rows of ids in whatever a loader returned."""
    if isinstance(value, torch.Tensor):
        return list(value)
    if isinstance(value, tuple):
        return rows_of(value[0])
    if isinstance(value, dict):
        return rows_of(value["input_ids"])
    if isinstance(value, list) and isinstance(value[0], int):
        return [value]
    if isinstance(value, list | torch.utils.data.DataLoader | torch.utils.data.IterableDataset):
        return [row for item in value for row in rows_of(item)]
    return rows_of(value.input_ids)


def described(value):
    """Types and shapes, as a record's `returns` gives them."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}[{','.join(map(str, value.shape))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(described, value))})"
    if isinstance(value, list | torch.utils.data.IterableDataset):
        return f"list of {len(value)} {described(value[0])}"
    if isinstance(value, torch.utils.data.DataLoader):
        return f"DataLoader of {len(value)} {described(next(iter(value)))}"
    name = type(value).__name__
    if name in ("dict", "BatchEncoding", "TokenizerWrapper"):
        entries = vars(value) if name == "TokenizerWrapper" else value
        return f"{name}{{{', '.join(f'{key}: {described(item)}' for key, item in entries.items())}}}"
    return "None" if value is None else name
