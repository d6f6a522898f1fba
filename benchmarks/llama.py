"""GGUF files beside the same build's llama-perplexity: python -m benchmarks.llama [one_file five_files tasks].

This needs llama.cpp's programs on the PATH. Each side is timed as whole commands, from an empty cache and with the
same threads. Memory is the peak of all a command's processes together.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

import stages
from benchmarks.measure import CORPORA, Cost, interleaved, row
from stages.scoring.batches import TokenTree
from stages.util.ragged import Ragged
from stages.windows.plan import Plan
from tests.models import llama_programs as programs

CHUNKS, QUESTIONS = 32, 300
TEXT = CORPORA / "wikitext-2-raw/wiki.test.raw"
ON_TEXT = ["dataset=wikitext2", "protocol=llama_cpp", f"limit={CHUNKS}"]
FIVE_TYPES = (*programs.TYPES, "Q6_K", "Q3_K_M")


def cost_of(*words, **variables):
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        options = {"env": os.environ | variables, "stdout": output, "stderr": subprocess.STDOUT}
        process = psutil.Popen(list(map(str, words)), **options)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
        output.seek(0)
        cost = Cost(time.perf_counter() - start, peak / 2**20, output.read())
    if process.returncode:
        raise RuntimeError(f"{words} failed:\n{cost.output[-4000:]}")
    return cost


def evaluate(*words):
    """The command's cost. Its output is its last result, with the bytes of its reference."""
    with tempfile.TemporaryDirectory() as home:
        cost = cost_of(sys.executable, "-m", "stages.evaluate", "--defaults", "--json", *words, LMSTAGES_HOME=home)
        result = json.loads([line for line in cost.output.splitlines() if line.startswith("{")][-1])
        sizes = {path.name: path.stat().st_size for path in Path(home).glob(".stages/results/*/data/*.npy")}
    return Cost(cost.seconds, cost.megabytes, result | sizes)


def llama_perplexity(path, *flags):
    return cost_of("llama-perplexity", "-m", path, "-f", TEXT, "--chunks", CHUNKS, "-t", os.cpu_count(), *flags)


def one_file(folder):
    path, engines = folder / "Q4_K_M.gguf", {"llama_cpp": 1e-4, "llama_server": 1e-3}
    ours = [partial(evaluate, path, f"tokenizer={programs.MODEL}", f"engine={name}", *ON_TEXT) for name in engines]
    *costs, peer = interleaved(*ours, partial(llama_perplexity, path), rounds=1)
    for (engine, tolerance), cost in zip(engines.items(), costs, strict=True):
        if (difference := abs(cost.output["perplexity"] / programs.figures_in(peer.output)[0] - 1)) > tolerance:
            raise RuntimeError(f"Under {engine}, the perplexities differ by {difference:.4%}.")
        work = f"`engine={engine}`, SmolLM2-135M at Q4_K_M, {CHUNKS} chunks"
        row(work, "llama-perplexity", cost, peer, 1, f"the perplexities differ by {difference:.4%}")


def five_files(folder):
    paths, base = [folder / f"{kind}.gguf" for kind in FIVE_TYPES], ["--kl-divergence-base", folder / "logits"]
    for path in paths[len(programs.TYPES) :]:
        programs.run("llama-quantize", folder / "F32.gguf", path, path.stem)
    cost = evaluate(*paths, f"reference={programs.MODEL}", *ON_TEXT)
    runs = [llama_perplexity(folder / "F32.gguf", *base)]
    runs += [llama_perplexity(path, *base, "--kl-divergence") for path in paths]
    peer = Cost(sum(run.seconds for run in runs), max(run.megabytes for run in runs))
    ours, theirs = (size / 1e3 / CHUNKS / 255 for size in (cost.output["states.npy"], base[1].stat().st_size))
    note = f"the reference takes {ours:.1f} kB a token and its head, against {theirs:.0f} kB a token"
    row("A reference and five files, with KL", "llama-perplexity --kl-divergence", cost, peer, 2, note)


def tasks(folder):
    """A task's tokens are counted with each question's context once."""
    model = [folder / "Q4_K_M.gguf", f"tokenizer={programs.MODEL}"]
    data = stages.build("chunk", model=programs.MODEL, dataset="arc_easy", limit=QUESTIONS, role="eval") / "data"
    ids, plan, trees = Ragged.open(data).values, Plan.open(data / "plan.npy"), [TokenTree() for _ in range(QUESTIONS)]
    for index, question in enumerate(plan.group):
        trees[question].add(plan.window(ids, index)[:-1].tolist(), sys.maxsize)
    tokens = sum(len(tree.tokens) for tree in trees)
    text, cost = evaluate(*model, *ON_TEXT), evaluate(*model, "dataset=arc_easy", f"limit={QUESTIONS}")
    peer = Cost(text.seconds * tokens / (511 * CHUNKS), text.megabytes)
    row(f"{QUESTIONS} questions of ARC-Easy, Q4_K_M", f"as many tokens of text, {tokens:,}", cost, peer, 0.5)


def main():
    if not programs.ARE_INSTALLED:
        print("| GGUF files | llama-perplexity | | | | | skipped: llama.cpp's programs are not on the PATH |")
        return
    os.environ |= {"LMSTAGES_DATA": str(CORPORA), "OMP_NUM_THREADS": str(os.cpu_count())}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LMSTAGES_HOME"] = f"{folder}/home"
        programs.write_files(Path(folder))
        for benchmark in (one_file, five_files, tasks):
            if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
                benchmark(Path(folder))


if __name__ == "__main__":
    main()
