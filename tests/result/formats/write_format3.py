"""Writes `format3.tar.xz`: a project, its cache and its remote, as the first release of format 3 left them.

It must run against that release, and never needs to run again:

    git worktree add ../format3 92af921
    PYTHONPATH=../format3 python tests/result/formats/write_format3.py
"""

import json
import os
import pickle
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import stages
from stages.cli.init import init
from tests.projects import command, shell, write_corpus, write_model


def write(root):
    init(project := root / "project")
    os.chdir(project)
    for seed, name in enumerate(("model", "sibling", "saved")):
        write_model(Path(name), seed)
    write_corpus(Path("corpus"))
    Path("params.yaml").write_text("dataset: files\ndataset.path: corpus\nmodel: model\nnsamples: 4\n")
    shell("dvc", "remote", "add", "--default", "team", "../remote")
    shell("dvc", "repro")

    def score(model, **settings):
        return stages.perplexity(model, dataset={"path": "corpus"}, **settings)

    kept = score("sibling", reference="model", name="w4", tags={"bits": 4}, size_bytes=4000)
    score("sibling", name="first name").relabel("second name", {"seed": 1})
    score("sibling", name="removed", seqlen=8).remove()
    for seed in (2, 3, 4):  # each replaces the one before
        write_model(Path("saved"), seed)
        score("saved")
    write_model(Path("saved"), 3)
    score("saved")  # the second of them stands again

    results = stages.results(superseded=True) + stages.results(removed=True)
    expected = [{"values": one.to_dict(), "removed": one.removed, "nll": one.nll.tolist()} for one in results]
    (root / "expected.json").write_text(json.dumps(expected))
    state = kept.__getstate__() | {"location": None}  # so that the file holds no path of this machine
    with patch.object(type(kept), "__getstate__", lambda _: state):
        (root / "result.pickle").write_bytes(pickle.dumps(kept))
    command("cache", "push")
    for name in (".git", ".dvc/tmp", ".stages"):  # these hold paths and inodes
        shutil.rmtree(name, ignore_errors=True)


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("format3.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        with tarfile.open(target, "w:xz") as archive:
            archive.add(folder, ".")
