"""Writes `format1.tar.xz`: a project, its cache and its remote, as the release of format 1 left them.

It must run against that release, and never needs to run again:

    git worktree add ../format1 ecac528
    PYTHONPATH=../format1 python tests/result/formats/write_format1.py
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from stages.cli.init import init
from stages.export.training import ChunkDataset
from tests.projects import command, folder_of, shell, write_corpus, write_model

EVALUATIONS = {
    "model": [],
    "sibling": ["model=sibling", "reference=model"],
    "stranger": ["model=stranger"],
    "sibling, two windows": ["model=sibling", "dataset.eval_windows=2"],
}


def write(root):
    project = root / "project"
    init(project)
    write_model(project / "model")
    write_model(project / "sibling", seed=1)
    write_model(project / "stranger", tokenizer_seed=1)
    write_corpus(project / "corpus")
    (project / "model/notes.txt").write_text("Format 1 took this file for a part of the model.\n")
    (project / "params.yaml").write_text("dataset: files\ndataset.path: corpus\nmodel: model\nnsamples: 4\n")
    shell("dvc", "remote", "add", "--default", "team", "../remote", cwd=project)
    shell("dvc", "repro", cwd=project)

    perplexities = {}
    for name, words in EVALUATIONS.items():
        folder = folder_of(command("evaluate", *words, cwd=project))
        perplexities[name] = json.loads((folder / "metrics.json").read_text())["perplexity"]
    chunks = folder_of(command("chunk", "role=train", "chunker=documents", "pad_id=7", "pad_to=40", cwd=project))
    last_chunk = {name: values.tolist() for name, values in ChunkDataset(chunks)[-1].items()}
    expected = {"perplexities": perplexities, "chunks": chunks.name, "last_chunk": last_chunk}
    (root / "expected.json").write_text(json.dumps(expected))
    command("cache", "push", cwd=project)
    for name in (".git", ".dvc/tmp", ".stages/memo", ".stages/digests"):  # these hold paths and inodes
        shutil.rmtree(project / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        with tarfile.open(Path(__file__).with_name("format1.tar.xz"), "w:xz") as archive:
            archive.add(folder, ".")
