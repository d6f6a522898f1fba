"""A report over many results, listing and removing them, and a folder of many small files: how their time grows."""

import itertools
import os
import sys
import tempfile
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path

import torch

import stages
from benchmarks.measure import Cost, command, interleaved, timed
from stages.result.kept import open_store
from stages.store.home import Home
from tests.projects import prose, write_corpus, write_model

LISTING = """
import time
from stages import results
start = time.perf_counter()
print(len(results()), time.perf_counter() - start)
"""


def growth_row(work, peer, large, small, most, note=""):
    times = large.seconds / small.seconds
    verdict = f"at most {most}×" + ("" if times <= most else ", missed")
    print(f"| {work} | {peer} | {large} | {small} | {times:.1f}× the time | {verdict} | {note} |", flush=True)


def keep_results(root, count):
    """Named results of a tiny model whose weights drift, each against one reference."""
    from transformers import AutoModelForCausalLM

    os.environ["LMSTAGES_HOME"] = str(root / f"home{count}")
    model = AutoModelForCausalLM.from_pretrained(root / "model")
    for number in range(count):
        model.lm_head.weight.data += 1e-3 * torch.randn_like(model.lm_head.weight)
        labels = {"name": f"model-{number}", "tags": {"step": number}, "size_bytes": 10**6 + 997 * (number % 89)}
        with redirect_stderr(StringIO()):
            stages.perplexity(model, None, {"path": root / "corpus"}, reference=root / "model", **labels)


def results(root):
    write_model(root / "model"), write_corpus(root / "corpus")
    keep_results(root, 100)
    for times in (10, 100):
        copy_results(root / "home100", root / f"home{100 * times}", times)

    def listing(count):
        done = command([sys.executable, "-c", LISTING], LMSTAGES_HOME=root / f"home{count}")
        found, seconds = done.output.split()
        assert int(found) == count
        return Cost(float(seconds))

    def whole_command(name, count):
        return command([sys.executable, "-m", "stages", name], LMSTAGES_HOME=root / f"home{count}")

    def growth(work, measure, large, small, rounds):
        costs = interleaved(partial(measure, large), partial(measure, small), rounds=rounds)
        growth_row(f"{work} {large:,} results", f"itself on {small:,}", *costs, 10)

    growth("A report over", partial(whole_command, "report"), 1000, 100, rounds=2)
    growth("`lmstages results` on", partial(whole_command, "results"), 10_000, 1000, rounds=5)
    growth("`stages.results()` in a new process, on", listing, 10_000, 1000, rounds=9)
    os.environ["LMSTAGES_HOME"] = str(root / "home1000")
    chosen = stages.results()[::100]
    removing = timed(lambda: [result.remove() for result in chosen])
    print(f"| Ten `remove()` calls among 1,000 results | | {removing} | | | 1 s | |")


def copy_results(source, home, times):
    """Each result under several names, which is quicker than scoring so many."""
    os.environ["LMSTAGES_HOME"] = str(source)
    originals = stages.results()
    os.environ["LMSTAGES_HOME"] = str(home)
    store = open_store(Home.find())
    for number, result in itertools.product(range(times), originals):
        store.add_files({name: result.path(name) for name in result.files}, result.files)
        fields = result.to_fields() | {"id": f"{result.id}{number}", "name": f"{result.name}-{number}", "turn": 1}
        store.write(fields["id"], fields)


def small_files(root):
    """Of 500 bytes each, a thousand to a folder. The tokenizer is cached already."""
    write_model(root / "model", context=1024)
    text, costs = prose(200_000), []
    for count in (200_000, 20_000):
        for number in range(count):
            path = root / f"files{count}/{number // 1000}/{number}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{number} {text[number * 4 : number * 4 + 494]}")
        home = {"LMSTAGES_HOME": root / f"files-home{count}"}
        command([sys.executable, "-m", "stages.tokenizer", "model=model"], root, **home)
        words = [sys.executable, "-m", "stages.sample", "model=model", f"dataset.path=files{count}"]
        costs.append([command([*words, f"seqlen={seqlen}"], root, **home) for seqlen in (256, 512)])
    for work, large, small, aim in zip(("from an empty cache", "at another seqlen"), *costs, (10, 3), strict=True):
        verdict = f"{aim} s" + ("" if small.seconds <= aim else ", missed")
        print(f"| A calibration set from 20,000 files, {work} | | {small} | | | {verdict} | |")
        growth_row("The same from 200,000 files", "itself on 20,000", large, small, 12)


if __name__ == "__main__":
    for benchmark in (results, small_files):
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                benchmark(Path(folder))
