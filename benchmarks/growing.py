"""A corpus of 1 GB in 400 files: the first run beside datatrove, and then what one more file costs."""

import argparse
import csv
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import CORPORA, Cost, command, row
from benchmarks.texts import write_shards
from benchmarks.tokenizing import child, digest
from stages import load_array

SHARD_MEGABYTES = 2.5
CORPUS = ["dataset.path=../corpus", "dataset.documents=rows", "dataset.eval_split=null"]
PARAMS = "dataset: files\n" + "".join(f"{word.replace('=', ': ')}\n" for word in CORPUS)
# The commands in dvc.yaml call `python`.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def run(home: Path, *words: str) -> Cost:
    return command(words, home, LMSTAGES_HOME=home, LMSTAGES_DATA=CORPORA, PATH=PATH, DVC_NO_ANALYTICS=1)


def new_home(home: Path, params: str = PARAMS) -> Path:
    """A project on the team's remote, with the tokenizer already frozen."""
    command(["lmstages", "init", home], PATH=PATH)
    (home / "params.yaml").write_text(params)
    run(home, "dvc", "remote", "add", "--default", "team", str(home.parent / "remote"))
    run(home, "lmstages", "tokenizer")
    return home


def stored(root: Path) -> int:
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def folder_of(cost: Cost) -> Path:
    return Path(cost.output.splitlines()[-1])


def beside_datatrove(home: Path, ours: Cost, work: str) -> None:
    backend, out = folder_of(run(home, "lmstages", "tokenizer")) / "backend.json", home.parent / "datatrove"
    peer = child("with_datatrove", backend, home.parent / "corpus/*.jsonl", out)
    ids = np.asarray(load_array(folder_of(ours), "values"))
    assert digest(ids) == digest(np.fromfile(next(out.glob("*.ds")), np.uint16)), "the ids differ"
    shutil.rmtree(out)
    row(work, "datatrove", ours, peer, 2, f"{len(ids) / 1e6:.0f} million tokens")


def growth_row(work: str, first: Cost, next_: Cost, added: int, file_size: int, alone: Cost | None) -> None:
    """`alone` is the first run on a corpus of only the new file. Only the rows that have it have an aim in time."""
    share, times = next_.seconds / first.seconds, added / file_size
    aim = "3× the file" + ", missed" * (times >= 3)
    note = f"{added / 1e6:.2f} MB more, {times:.2f}× the file"
    if alone:
        aim += "; a tenth of the time" + ", missed" * (share >= 0.1)
        note += f"; that file alone takes {alone.seconds:.3g} s"
    cells = [f"One more file: {work}", "the first run", next_, first, f"{share:.1%} of the time", aim, note]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def on_one_file(path: Path, home: Path, words: list[str]) -> Cost:
    new_home(home, PARAMS.replace("../corpus", str(path)))
    return run(home, *words)


def measure(root: Path, files: int, with_peer: bool) -> None:
    *_, last = write_shards(root / "corpus", files + 1, SHARD_MEGABYTES)
    passage = " ".join((CORPORA / "ptb/ptb.test.txt").read_text("utf-8").split()[5000:5080])
    with last.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"text": passage}) + "\n")
    size, waiting = last.stat().st_size, last.rename(root / last.name)
    ours, repro, colleague = (new_home(root / name) for name in ("ours", "repro", "colleague"))
    chunk = ["lmstages", "chunk", "role=train"]
    works = {  # each with its home, its command, and the folder that it adds to
        "the command": (ours, chunk, ours / ".dvc/cache"),
        "`dvc repro`": (repro, ["dvc", "repro", "chunk@train"], repro / ".dvc/cache"),
        "`cache push`": (ours, ["lmstages", "cache", "push"], root / "remote"),
        "a colleague's `pull=true`": (colleague, [*chunk, "pull=true"], colleague / ".dvc/cache"),
        "`overlap`": (ours, ["lmstages", "overlap", "eval_dataset=ptb_new"], ours / ".dvc/cache"),
    }
    first = {work: run(home, *words) for work, (home, words, _) in works.items()}
    if with_peer:
        beside_datatrove(ours, first["the command"], f"{files} files of {SHARD_MEGABYTES} MB tokenized and chunked")
    run(ours, "lmstages", "cache", "push")  # what `overlap` made of the test text
    alone = {
        work: on_one_file(waiting, root / f"alone{index}", works[work][1]) for index, work in enumerate(list(works)[:2])
    }
    waiting.rename(last)
    os.sync()
    for work, (home, words, grows) in works.items():
        before, cost = stored(grows), run(home, *words)
        growth_row(work, first[work], cost, stored(grows) - before, size, alone.get(work))
    with (folder_of(cost) / "rows.csv").open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["file"] == last.name, "the planted passage was not found"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=400)
    parser.add_argument("--no-peer", action="store_true", help="leave out datatrove, which takes minutes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), options.files, not options.no_peer)


if __name__ == "__main__":
    main()
