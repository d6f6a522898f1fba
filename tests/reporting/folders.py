"""Results and samples with made-up losses, laid out as the pipeline writes them, and reports on them."""

import csv
import html
import json
import re
import tempfile
from pathlib import Path

import numpy as np

import stages
from stages.reporting.passages import worst_passages, worst_tokens
from stages.result.result import Result
from stages.scoring.metrics import size_metrics, summarize
from stages.util.files import hash_file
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


LABELS = ("tags", "size_label", "asked_at", "is_named", "own_notes", "command", "reference_commit")


def evaluation(root, name="model", loss=3.0, *, windows=4, word=" w{}", arrays=None, plan=None, **settings):
    """Disjoint windows over the ids 0, 1, 2 ..., whose mean loss is `loss`. A reference's is 2.

    `settings` may hold labels too, and `arrays` replace those that are made up.
    """
    labels = {key: settings.pop(key) for key in LABELS if key in settings}
    definition = DEFINITION | {"text": settings.get("dataset", "1234"), "weights": name} | settings
    seqlen, reference = definition["seqlen"], definition["reference"]
    if reference:
        of_reference = {"reference_weights": reference, "reference_dtype": "float32", "reference_logits": "float32"}
        definition = of_reference | definition
    plan, ids = plan or Plan.of(np.arange(windows) * seqlen, seqlen), np.arange(windows * seqlen)
    spread = np.repeat(np.arange(len(plan)) - (len(plan) - 1) / 2, plan.scored) / 4
    made = {"nll": (loss + spread).astype(np.float32), "correct": spread > 0, "targets": ids[ids % seqlen > 0]}
    if reference:
        kl = (loss - 2) * (1 + spread / len(plan))
        made |= {"reference_nll": np.full(len(spread), 2, np.float32), "kl": kl, "agree": spread < 0}
    arrays, folder = made | (arrays or {}), Path(tempfile.mkdtemp(dir=root))
    for array, values in arrays.items():
        np.save(folder / f"{array}.npy", values)
    del arrays["targets"]
    kind = {"unit": "passage", "accuracy_name": "accuracy"} if definition["protocol"] == "lambada" else {}
    metrics = summarize(arrays, plan, np.stack([4 * plan.scored, plan.scored / 2], axis=1), **kind)
    files = {"metrics": metrics | size_metrics(None, 10**6)}
    if reference:
        files["metrics"] |= {"reference_size_bytes": 4 * 10**6, "reference_bits_per_weight": 32}
        for file, worst in (("passages", worst_passages), ("tokens", worst_tokens)):
            files[file] = worst(arrays, plan, ids, Words(word))
    for file, content in files.items():
        (folder / f"{file}.json").write_text(json.dumps(content))
    plan.save(folder / "plan.npy")
    outputs = {path.name: hash_file(path) for path in folder.iterdir()}
    (folder / "manifest.json").write_text(json.dumps({"counts": {"definition": definition}, "outputs": outputs}))
    command = "python -m stages.evaluate model={} seqlen=" + str(seqlen)
    usual = {"name": name, "command": command.format(name), "reference_command": command.format(reference)}
    return Result.of_folder(folder, usual | {"version": "1.2.3"} | labels)


def candidate(root, name, loss, size=10**6, tags=None, **settings):
    return evaluation(root, name, loss, size_label=size, tags=tags or {}, **{"reference": "original"} | settings)


def written(root, *results, **options):
    """The text of each of the report's main files."""
    out = stages.write_report(results, root / "out", **options).parent
    return {path.name: path.read_text("utf-8") for path in sorted(out.glob("*.*"))}


def sheet(files):
    return {row["model"]: row for row in csv.DictReader(files["table.csv"].splitlines())}


def plain(text):
    """Without a format's escapes and line breaks."""
    return " ".join(html.unescape(re.sub(r"<textarea.*?</textarea>|\\", "", text, flags=re.DOTALL)).split())


def sample(root, rows, tokenizer="aaaa"):
    ids = np.array(rows)
    definition = {"dataset": "c4", "tokenizer": tokenizer, "nsamples": len(ids), "seqlen": ids.shape[1], "seed": 0}
    folder = Path(tempfile.mkdtemp(dir=root))
    np.save(folder / "input_ids.npy", ids)
    (folder / "manifest.json").write_text(json.dumps({"counts": {"definition": definition}}))
    return folder
