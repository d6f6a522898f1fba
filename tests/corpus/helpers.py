"""Reading a source as the pipeline does, without the pipeline."""

import hashlib
import json
import tempfile
from pathlib import Path

from stages.corpus.download import write_rows
from stages.corpus.sources import SplitQuery, locate
from stages.util.ragged import Ragged


class MemoryPins:
    def __init__(self):
        self.answers = {}

    def digest(self, path):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()

    def once(self, name, work):
        return work()

    def ask_hub(self, name, ask):
        if name not in self.answers:
            self.answers[name] = json.dumps(ask(), sort_keys=True)
        return json.loads(self.answers[name])


def find(source, split="train", pins=None, **settings):
    if isinstance(source, Path):
        source, settings = "files", {"path": str(source), **settings}
    return locate(SplitQuery(source=source, split=split, **settings), pins or MemoryPins())


def texts(ragged):
    return [ragged.text(index) for index in range(len(ragged))]


def load(source, split="train", **settings):
    """The rows and counts of a source, or of a path."""
    located = find(source, split, **settings)
    key, local = json.loads(json.dumps([located.key, located.local], sort_keys=True))
    with tempfile.TemporaryDirectory() as out:
        counts = write_rows(key, local, Path(out))
        return texts(Ragged.open(Path(out))), counts


def rows(source, split="train", **settings):
    return load(source, split, **settings)[0]
