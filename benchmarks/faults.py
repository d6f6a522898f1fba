"""Kill the whole pipeline at random points, let it finish, and compare every output with an unbroken run's.

Each kill follows the start of a step by a millisecond to a second, so that short steps are hit as well as long ones.
Each run is a fork of this process, with the imports done.
"""

import argparse
import math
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
import stages.run.steps
from benchmarks.texts import write_jsonl
from stages.planning.graph import declarations
from stages.run.arguments import request_from
from tests.projects import contents, ran, write_model


def pipeline(root: Path, home: Path) -> None:
    """In a fork: make everything, then copy each step's folder to where it can be compared."""
    os.environ.update(LMSTAGES_HOME=str(home), LMSTAGES_VERBOSE="1")  # the log then names each step
    os.dup2(os.open(root / "log", os.O_WRONLY), 2)
    settings = {"model": root / "model", "reference": root / "reference", "limit": 600}
    settings |= {"dataset": {"name": "files", "path": root / "corpus"}}
    stages.build("report", **settings)
    (home / "built").touch()
    for name in declarations():
        (output,) = request_from(settings).make(name)  # `build` would refuse the keys of later stages
        shutil.copytree(output.folder, home / "outputs" / name)


def start(work, *arguments) -> multiprocessing.Process:
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def attempt(root: Path, home: Path, steps: float = math.inf, seconds: float = 0) -> bool:
    """Run until `seconds` after that many steps have started, and say whether it had to be killed."""
    (root / "log").write_text("")
    process, deadline = start(pipeline, root, home), math.inf
    while process.is_alive() and not (home / "built").exists():
        if deadline == math.inf and len(ran((root / "log").read_text())) >= steps:
            deadline = time.monotonic() + seconds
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
    parser.add_argument("--kills", type=int, default=100)
    wanted, rng = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for seed, name in enumerate(("model", "reference")):
            start(write_model, root / name, seed).join()  # in a fork, as threads started here would not survive one
        (root / "corpus").mkdir()
        write_jsonl(root / "corpus/train.jsonl", 18)
        write_jsonl(root / "corpus/test.jsonl", 0.2)
        attempt(root, root / "unbroken")
        expected = contents(root / "unbroken/outputs")

        kills, runs = Counter(), 0
        while kills.total() < wanted:
            home = root / "broken"
            while kills.total() < wanted and attempt(root, home, rng.randint(1, 3), 10 ** rng.uniform(-3, 0)):
                kills[re.sub("@.*", "", ran((root / "log").read_text())[-1])] += 1
            if not (home / "built").exists():
                attempt(root, home)
            if contents(home / "outputs") != expected:
                raise RuntimeError(f"the outputs differ after {kills.total()} kills")
            runs += 1
            shutil.rmtree(home)
    places = ", ".join(f"{name} {count}" for name, count in kills.most_common())
    print(f"{kills.total()} kills over {runs} runs from an empty cache; all {len(expected)} output files identical.")
    print(f"Kills by the stage last started: {places}.")


if __name__ == "__main__":
    main()
