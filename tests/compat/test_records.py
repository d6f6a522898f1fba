"""The drop-in loaders give what the originals gave in this environment, and recipes what they gave in the papers'."""

import inspect
import random
from functools import cache
from importlib import import_module

import numpy as np
import pytest
import transformers

from stages import build, calibration
from stages.compat import loader_data
from stages.util.libraries import has_slow_tokenizers
from stages.util.ragged import Ragged
from stages.windows.plan import Plan
from tests.compat import records
from tests.compat.records import RECORDS, parameters, recipe_of, rows_of, summary, tokenizer_name

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")
CALLS = [record for record in RECORDS if record["function"]]
WORKED = [record for record in RECORDS if "parts" in record and "training" not in record["parts"]]
DATASETS = {"pile": "pile_val", "pileval": "pile_val", "NeelNanda/pile-10k": "pile_10k"}


@pytest.fixture(scope="module")
def stand_ins(shared, tmp_path_factory):
    root = tmp_path_factory.mktemp("stand-ins")
    records.write_stand_ins(root)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setenv("LMSTAGES_DATA", str(root))
        yield root


@cache
def load(name, cls="AutoTokenizer", **options):
    return getattr(transformers, cls).from_pretrained(name, **options)


def call(record):
    module, arguments = import_module(f"stages.compat.{recipe_of(record)}"), dict(record["arguments"])
    function = getattr(module, record["function"].replace("get_act_scales", "get_rows"))
    if record["function"] == "get_examples":
        random.seed(arguments.pop("seed"))
    if record["function"] == "CustomJsonDataset":
        rows = loader_data.documents({"name": "wikitext2", "documents": "rows"})
        arguments["dataset"] = [{"text": rows.text(index)} for index in range(len(rows))]
    if "tokenizer" in inspect.signature(function).parameters:
        return function(tokenizer=load(tokenizer_name(record), **record["loaded_with"]), **arguments)
    return function(model=tokenizer_name(record), **arguments)


@pytest.mark.parametrize("record", parameters(CALLS))
def test_a_drop_in_loader_gives_what_the_original_gives_here(stand_ins, record):
    records.skip_unless_loadable(record)
    expected = record if has_slow_tokenizers() or record["transformers5"] == "same" else record["transformers5"]
    returned = call(record)
    if "raises" in expected:  # on a row of exactly seqlen tokens, which is taken whole here
        assert {len(row) for row in rows_of(returned)} in ({256}, {257}, {256 * 256})
        return
    values = [value for value in returned if value is not None] if isinstance(returned, tuple) else [returned]
    values = values[-len(expected["parts"]) :]  # LLM-Pruner's first is the train split's text
    assert {name: summary(rows_of(value)) for name, value in zip(expected["parts"], values, strict=True)} == expected[
        "parts"
    ]
    if expected is record and not (recipe_of(record) == "gptq" and "c4" in record["arguments"]["name"]):
        assert (
            records.described(returned) == record["returns"]
        )  # GPTQ's C4 comes as an encoding, which has input_ids too


def first_of(arguments, *names):
    return next((arguments[name] for name in names if name in arguments), None)


@pytest.mark.parametrize("record", parameters(WORKED))
def test_a_recipe_gives_the_papers_tokens_in_any_environment(stand_ins, record):
    records.skip_unless_loadable(record)
    arguments, parts, model = record["arguments"], record["parts"], tokenizer_name(record)
    name = first_of(arguments, "name", "dataset_name", "dataset", "data")
    dataset = DATASETS.get(name, name)
    if arguments.get("split") == "validation":
        dataset = {"name": dataset, "split": "test" if dataset == "wikitext2" else "validation"}
    seqlen = first_of(arguments, "seqlen", "seq_len", "block_size")
    settings = {"recipe": recipe_of(record), "seqlen": seqlen}

    found = {}
    if "calibration" in parts:
        sampling = settings | {"nsamples": first_of(arguments, "nsamples", "n_samples", "num_samples", "train_size")}
        if "validation" in parts:
            sampling["dataset.validation_samples"] = arguments["val_size"]
            found["validation"] = np.load(
                build("sample", dataset=dataset, model=model, **sampling) / "validation_ids.npy"
            )
        datasets = [dataset]
        if dataset == "mix":
            datasets, sampling["nsamples"] = ["wikitext2", "ptb", "c4"], sampling["nsamples"] // 3
        found["calibration"] = [row for one in datasets for row in calibration(one, model, **sampling)]
    if "evaluation" in parts:
        folder = build("chunk", eval_dataset=dataset, model=model, role="eval", **settings) / "data"
        ids, plan = Ragged.open(folder).values, Plan.open(folder / "plan.npy")
        windows = [plan.window(ids, index) for index in range(len(plan))]
        rows, length = parts["evaluation"]["shape"]
        found["evaluation"] = windows
        if rows == 1:  # the loader leaves the cutting to its loop
            assert len(plan) == length // seqlen
            found["evaluation"] = [np.concatenate([*windows, ids[len(plan) * seqlen : length]])]
    assert {name: summary(rows) for name, rows in found.items()} == parts
