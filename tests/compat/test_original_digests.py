"""The main claim, in any clone: on a small free text, the adapters give the ids that the original loaders gave.

The text stands in for every corpus. With the originals at hand, the recorded digests are checked against them too,
and `RECORD_DIGESTS=1 pytest tests/compat/test_original_digests.py` writes them again.
"""

import gzip
import hashlib
import json
import os
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
from datasets import Dataset, DatasetDict
from transformers import AutoTokenizer

from stages.compat import aqlm, gptq_triton, mamba
from tests.compat import originals
from tests.projects import FREE_TEXT

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")

DIGESTS = FREE_TEXT.with_name("original_digests.json")
# transformers 4 gives other ids for SmolLM2, since it splits off digits as the tokenizer.json says.
MODELS = [
    "openai-community/gpt2",
    "EleutherAI/pythia-70m",
    pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.newest),
]
LINES = FREE_TEXT.read_text("utf-8").splitlines(keepends=True)
SPLITS = {"train": LINES, "valid": LINES[:16], "test": LINES[12:]}


@pytest.fixture
def free_corpora(tmp_path, monkeypatch):
    documents = "".join(json.dumps({"text": line.strip()}) + "\n" for line in LINES if line.strip()).encode()
    files = {"redpajama/rows.jsonl": documents}
    for name in ("train.00000-of-01024", "validation.00000-of-00008"):
        files[f"c4/c4-{name}.json.gz"] = gzip.compress(documents)
    for split, lines in SPLITS.items():
        files[f"wikitext-2-raw/wiki.{split}.raw"] = files[f"ptb/ptb.{split}.txt"] = "".join(lines).encode()
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    monkeypatch.setenv("LMSTAGES_DATA", str(tmp_path))
    return tmp_path


def digest(value):
    """Of every id in a result, in order, with its shape."""
    if isinstance(value, list | tuple):
        return hashlib.sha256("".join(map(digest, value)).encode()).hexdigest()[:16]
    ids = np.asarray(value, "<i8")
    return hashlib.sha256(repr(ids.shape).encode() + ids.tobytes()).hexdigest()[:16]


def results(model, aqlm_module, triton_module, mamba_module):
    tokenizer, found = AutoTokenizer.from_pretrained(model), {}
    for name in ("wikitext2", "ptb", "ptb_new", "c4", "c4_new", "pajama"):
        found[f"aqlm {name}"] = aqlm_module.get_loaders(name, 8, 1, 50, False, model)
        if name != "pajama":
            found[f"aqlm {name} eval"] = aqlm_module.get_loaders(name, 8, 1, 50, True, model)
    for name in ("wikitext-2", "ptb", "ptb-new", "c4"):
        found[f"gptq-triton {name}"] = triton_module.get_dataset(name, tokenizer, 8, 2, 50)
    mamba_module.get_tokenizer = lambda args: tokenizer
    args = SimpleNamespace(dataset="wikitext", dataset_subset="wikitext-2-raw-v1", sequence_length=32)
    found["mamba-jax wikitext"] = [split[:]["input_ids"] for split in mamba_module.setup_dataset(args)]
    return {name: digest(value) for name, value in found.items()}


@pytest.mark.newest
@pytest.mark.parametrize("model", MODELS)
def test_the_digests_are_those_of_the_originals(shared, free_corpora, model, monkeypatch):
    modules = [originals.load(shared, f"{name}_datautils", free_corpora) for name in ("aqlm", "gptq_triton")]
    rows = {
        split: Dataset.from_dict(
            {"text": originals.wikitext_rows(free_corpora / f"wikitext-2-raw/wiki.{split[:5]}.raw")}
        )
        for split in ("train", "validation")
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: DatasetDict(rows))
    found = results(model, *modules, originals.load(shared, "mamba_jax_dataset"))
    if os.environ.get("RECORD_DIGESTS"):
        DIGESTS.write_text(json.dumps(json.loads(DIGESTS.read_text()) | {model: found}, indent=1) + "\n")
    assert found == json.loads(DIGESTS.read_text())[model]


@pytest.mark.parametrize("model", MODELS)
def test_the_adapters_give_the_recorded_digests(free_corpora, model, monkeypatch):
    monkeypatch.setattr(mamba, "get_tokenizer", mamba.get_tokenizer)  # `results` replaces it
    assert results(model, aqlm, gptq_triton, mamba) == json.loads(DIGESTS.read_text())[model]
