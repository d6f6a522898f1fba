"""GGUF files under both of llama.cpp's engines, beside llama-perplexity on the same chunks and with the same threads.

This needs llama-cpp-python, and llama.cpp's programs on the PATH. `make bench` runs it in the environment of
`make test-runtimes`.
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import stages
from benchmarks.measure import CORPORA, command, interleaved, row, timed
from tests.models import llama_programs as programs

CHUNKS = 32
WHOLE_TEXT_CHUNKS = 595  # in WikiText-2's test split, under SmolLM2's tokenizer
TEXT = CORPORA / "wikitext-2-raw/wiki.test.raw"
# The largest difference from llama-perplexity, and the speed that is aimed for.
ENGINES = {"llama_cpp": (0.005, 0.9), "llama_server": (0.001, 0.8)}
THREADS = ["-t", os.cpu_count()]


def evaluate(*words, chunks=CHUNKS):
    """The cost of the whole command from an empty cache, its last evaluation's metrics, and its reference's bytes."""
    with tempfile.TemporaryDirectory() as home:
        words = ["--defaults", "dataset=wikitext2", "protocol=llama_cpp", f"limit={chunks}", *words]
        variables = {"LMSTAGES_HOME": home, "OMP_NUM_THREADS": os.cpu_count()}
        cost = command([sys.executable, "-m", "stages.evaluate", *words], **variables)
        metrics = json.loads(Path(cost.output.splitlines()[-1], "metrics.json").read_text())
        sizes = {path.name: path.stat().st_size for path in Path(home).glob(".stages/results/*/data/*.npy")}
    return cost, metrics, sizes


def one_file(folder):
    """The times include loading the file. llama-perplexity's also includes about a second of tokenizing."""
    path, found = folder / "Q4_K_M.gguf", {}
    settings = {"protocol": "llama_cpp", "limit": CHUNKS}
    stages.perplexity(path, programs.MODEL, **settings | {"limit": 1})

    def ours(engine):
        options = settings | {"engine": engine, "force": True}
        return timed(lambda: found.update({engine: stages.perplexity(path, programs.MODEL, **options).perplexity}))

    def theirs():
        return timed(lambda: found.update(theirs=programs.perplexity(path, TEXT, CHUNKS, *THREADS)[0]))

    *costs, peer = interleaved(*(partial(ours, engine) for engine in ENGINES), theirs, rounds=2)
    for (engine, (tolerance, aim)), cost in zip(ENGINES.items(), costs, strict=True):
        difference = abs(found[engine] / found["theirs"] - 1)
        if difference > tolerance:
            raise RuntimeError(f"The perplexities differ: {found}")
        work = f"The `{engine}` engine, SmolLM2-135M at Q4_K_M, {CHUNKS} chunks"
        row(work, "llama-perplexity", cost, peer, aim, f"the perplexities differ by {difference:.4%}")


def gguf_reference(folder):
    _, _, sizes = evaluate(folder / "Q4_K_M.gguf", f"reference={folder / 'Q8_0.gguf'}", "engine=llama_server", chunks=2)
    tokens, vocabulary = 255 * WHOLE_TEXT_CHUNKS, 49152
    ours = sizes["states.npy"] * WHOLE_TEXT_CHUNKS / 2 + sizes["weight.npy"]
    _disk_row("A GGUF reference under `llama_server`", "its logits in float32", ours, 4 * tokens * vocabulary)


def _disk_row(work, peer, ours, theirs):
    verdict = "20×" if theirs >= 20 * ours else "20×, missed"
    sizes = f"{ours / 1e6:,.0f} MB | {theirs / 1e6:,.0f} MB | {theirs / ours:.1f}×"
    print(f"| {work}, for all of WikiText-2 | {peer} | {sizes} | {verdict} | scaled from fewer chunks |", flush=True)


def comparison(folder):
    paths, logits = [folder / f"{kind}.gguf" for kind in programs.TYPES], folder / "logits"

    def theirs():
        programs.perplexity(folder / "F32.gguf", TEXT, CHUNKS, *THREADS, "--kl-divergence-base", logits)
        for path in paths:
            programs.perplexity(path, TEXT, CHUNKS, *THREADS, "--kl-divergence-base", logits, "--kl-divergence")

    cost, _, sizes = evaluate("-m", f"model={','.join(map(str, paths))}", f"reference={programs.MODEL}")
    row("A reference and three files, with KL", "llama-perplexity --kl-divergence", cost, timed(theirs), 1)
    ours = sizes["states.npy"] * WHOLE_TEXT_CHUNKS / CHUNKS + sizes["weight.npy"]
    stored = logits.stat().st_size * WHOLE_TEXT_CHUNKS / CHUNKS
    _disk_row("That reference on disk", "its logits file", ours, stored)


def main():
    if not programs.ARE_INSTALLED:
        print("| GGUF files | llama-perplexity | | | | | skipped: llama.cpp's programs are not on the PATH |")
        return
    os.environ["LMSTAGES_DATA"] = str(CORPORA)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LMSTAGES_HOME"] = f"{folder}/home"
        programs.write_files(Path(folder))
        for benchmark in (one_file, gguf_reference, comparison):
            if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
                benchmark(Path(folder))


if __name__ == "__main__":
    main()
