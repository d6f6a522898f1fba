"""Writes `format2.tar.xz`: a project, its cache and its remote, as the release of format 2 left them.

It must run against that release, and never needs to run again:

    git worktree add ../format2 8214ac9
    PYTHONPATH=../format2 python tests/result/formats/write_format2.py
"""

import json
import os
import pickle
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

from transformers import AutoModelForCausalLM
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

import stages
from stages.cli.init import init
from tests.projects import command, prose, shell, write_corpus, write_model


def write(root):
    init(project := root / "project")
    os.chdir(project)
    for seed, name in enumerate(("model", "sibling", "saved")):
        write_model(Path(name), seed)
    write_corpus(Path("corpus"))
    Path("domains").mkdir()
    for seed, name in enumerate(("news", "code")):
        Path(f"domains/{name}.txt").write_text(prose(200, seed + 5))
    Path("params.yaml").write_text("dataset: files\ndataset.path: corpus\nmodel: model\nnsamples: 4\n")
    shell("dvc", "remote", "add", "--default", "team", "../remote")
    shell("dvc", "repro")

    corpus, model = {"path": "corpus"}, AutoModelForCausalLM.from_pretrained("sibling")
    with patch.object(GPT2MLP, "forward", lambda _, states: states):  # that release cached this reference as clean
        stages.perplexity(model, "model", corpus, reference="model")
    stages.perplexity("model", dataset=corpus, reference="model")
    for bits in (8, 4):
        model.lm_head.weight.data.mul_(0.9)
        labels = {"name": f"w{bits}", "tags": {"bits": bits}, "size_bytes": 1000 * bits}
        kept = stages.perplexity(model, "model", corpus, reference="sibling", **labels)
    stages.perplexity("saved", dataset=corpus)
    write_model(Path("saved"), 3)
    stages.perplexity("saved", dataset=corpus)
    stages.perplexity(model, "model", corpus, name="removed").remove()
    domains = {"path": "domains", "domain": "file", "eval_split": "all"}
    stages.perplexity("sibling", dataset=domains, protocol="documents", name="by domain")

    results = stages.results(superseded=True)
    expected = [{"values": result.to_dict(), "nll": result.nll.tolist()} for result in results]
    (root / "expected.json").write_text(json.dumps(expected))
    state = kept.__getstate__() | {"folder": Path("elsewhere")}  # so that the file holds no path of this machine
    with patch.object(type(kept), "__getstate__", lambda _: state):
        (root / "result.pickle").write_bytes(pickle.dumps(kept))
    command("cache", "push")
    for name in (".git", ".dvc/tmp", ".stages/memo", ".stages/digests"):  # these hold paths and inodes
        shutil.rmtree(name, ignore_errors=True)


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("format2.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        with tarfile.open(target, "w:xz") as archive:
            archive.add(folder, ".")
