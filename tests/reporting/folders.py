"""Evaluation and sample folders with made-up losses, laid out as the pipeline writes them."""

import json
import tempfile
from pathlib import Path

import numpy as np

from stages.reporting.figures import Figure
from stages.reporting.passages import worst
from stages.scoring.metrics import summarize
from stages.windows.plan import Plan

DEFINITION = {
    "dataset": "wikitext2",
    "split": "test",
    "separator": "\n\n",
    "protocol": "gptq",
    "seqlen": 32,
    "stride": None,
    "limit": None,
    "dtype": "float32",
    "logits": "float32",
    "tokenizer": "aaaa",
    "canonical": True,
    "reference": None,
}


class Words:
    """Shows each id as a word."""

    def __init__(self, word=" w{}"):
        self.word = word

    def pieces(self, ids):
        return [self.word.format(token) for token in ids]


def evaluation(root, model="model", loss=3.0, *, windows=4, word=" w{}", command=None, recency=None, **settings):
    """Disjoint windows over the ids 0, 1, 2 ..., whose mean loss is `loss`. A reference's is 2."""
    definition = DEFINITION | {"text": settings.get("dataset", "1234"), "weights": model} | settings
    definition["reference_weights"] = definition["reference"]
    seqlen = definition["seqlen"]
    plan = Plan.of(np.arange(windows) * seqlen, seqlen)
    ids = np.arange(windows * seqlen)
    spread = np.repeat(np.arange(windows) - (windows - 1) / 2, seqlen - 1) / 4
    arrays = {"nll": (loss + spread).astype(np.float32), "correct": spread > 0}
    folder = Path(tempfile.mkdtemp(dir=root))
    if definition["reference"]:
        arrays |= {"reference_nll": np.full(len(spread), 2, np.float32), "kl": np.abs(spread), "agree": spread < 0}
        (folder / "passages.json").write_text(json.dumps(worst(arrays, plan, ids, Words(word))))
    kind = {"unit": "passage", "accuracy_name": "accuracy"} if definition["protocol"] == "lambada" else {}
    metrics = summarize(arrays, plan, np.stack([4 * plan.scored, plan.scored / 2], axis=1), **kind)
    for name, array in (arrays | {"targets": ids[ids % seqlen > 0]}).items():
        np.save(folder / f"{name}.npy", array)
    plan.save(folder / "plan.npy")
    (folder / "metrics.json").write_text(json.dumps(metrics))
    (folder / "manifest.json").write_text(json.dumps({"counts": {"definition": definition}}))
    return Figure(folder, model, command or f"python -m stages.evaluate model={model} seqlen={seqlen}", recency)


def sample(root, rows, tokenizer="aaaa"):
    ids = np.array(rows)
    definition = {"dataset": "c4", "tokenizer": tokenizer, "nsamples": len(ids), "seqlen": ids.shape[1], "seed": 0}
    folder = Path(tempfile.mkdtemp(dir=root))
    np.save(folder / "input_ids.npy", ids)
    (folder / "manifest.json").write_text(json.dumps({"counts": {"definition": definition}}))
    return folder
