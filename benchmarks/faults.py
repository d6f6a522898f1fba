"""Kill the whole pipeline at random points, let it finish, and compare every output with an unbroken run's.

The model is a tiny random one, so that the kills fall in every stage and not nearly all in scoring. Each run is a fork
of this process, with the imports done, for the same reason.
"""

import argparse
import multiprocessing
import os
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import matplotlib.figure  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel  # noqa: F401

import stages
from benchmarks.texts import write_jsonl
from stages.config.graph import declarations
from stages.request import build  # noqa: F401
from tests.projects import contents, ran, write_model


def pipeline(root: Path, home: Path) -> None:
    """In a fork: make everything, then copy each step's folder to where it can be compared."""
    os.environ["LMSTAGES_HOME"] = str(home)
    os.dup2(os.open(root / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    settings = {"model": root / "model", "reference": root / "reference", "limit": 600}
    settings |= {"dataset": {"name": "files", "path": root / "corpus"}}
    stages.build("report", **settings)
    (home / "built").touch()
    for name in declarations():
        stage, _, role = name.partition("@")
        shutil.copytree(stages.build(stage, **settings, role=role or None), home / "outputs" / name)


def start(work, *arguments) -> multiprocessing.Process:
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def attempt(root: Path, home: Path, seconds: float) -> bool:
    """Run for at most that long, and say whether it had to be killed."""
    process, deadline = start(pipeline, root, home), time.monotonic() + seconds
    while process.is_alive() and not (home / "built").exists():
        if time.monotonic() > deadline:
            os.kill(process.pid, signal.SIGKILL)
            process.join()
            (home / "built").unlink(missing_ok=True)
            shutil.rmtree(home / "outputs", ignore_errors=True)
            return True
        time.sleep(0.001)
    process.join()
    if process.exitcode:
        raise RuntimeError((root / "log").read_text())
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    wanted, rng = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for seed, name in enumerate(("model", "reference")):
            start(write_model, root / name, seed).join()  # in a fork, as threads started here would not survive one
        (root / "corpus").mkdir()
        write_jsonl(root / "corpus/train.jsonl", 18)
        write_jsonl(root / "corpus/test.jsonl", 0.2)
        attempt(root, root / "unbroken", float("inf"))
        expected = contents(root / "unbroken/outputs")
        span = (root / "unbroken/built").stat().st_mtime - (root / "unbroken/.dvc/config").stat().st_mtime

        kills, runs = Counter(), 0
        while kills.total() < wanted:
            home = root / "broken"
            while attempt(root, home, rng.uniform(0, span / 2) if kills.total() < wanted else float("inf")):
                last = ["start-up", *ran((root / "log").read_text())][-1]
                kills[re.sub("@.*", "", last)] += 1
            if contents(home / "outputs") != expected:
                raise RuntimeError(f"the outputs differ after {kills.total()} kills")
            runs += 1
            shutil.rmtree(home)
    places = ", ".join(f"{name} {count}" for name, count in kills.most_common())
    print(f"{kills.total()} kills over {runs} runs from an empty cache; all {len(expected)} output files identical.")
    print(f"Kills by the stage last started: {places}.")


if __name__ == "__main__":
    main()
