"""GGUF files under the `llama_cpp` engine, beside llama-perplexity on the same chunks and with the same threads.

This needs llama-cpp-python, and llama.cpp's programs on the PATH. `make bench` runs it in the environment of
`make test-runtimes`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import stages
from benchmarks.measure import CORPORA, command, interleaved, row, timed
from tests.models import llama_programs as programs

CHUNKS = 32
WHOLE_TEXT_CHUNKS = 595  # in WikiText-2's test split, under SmolLM2's tokenizer
TEXT = CORPORA / "wikitext-2-raw/wiki.test.raw"
THREADS = ["-t", os.cpu_count()]


def evaluate(*words):
    """The cost of the whole command from an empty cache, its last evaluation's metrics, and its reference's bytes."""
    with tempfile.TemporaryDirectory() as home:
        words = ["--defaults", "dataset=wikitext2", "protocol=llama_cpp", f"limit={CHUNKS}", *words]
        variables = {"LMSTAGES_HOME": home, "OMP_NUM_THREADS": os.cpu_count()}
        cost = command([sys.executable, "-m", "stages.evaluate", *words], **variables)
        metrics = json.loads(Path(cost.output.splitlines()[-1], "metrics.json").read_text())
        sizes = {path.name: path.stat().st_size for path in Path(home).glob(".stages/results/*/data/*.npy")}
    return cost, metrics, sizes


def one_file(folder):
    """Both times include loading the file. llama-perplexity's also includes about a second of tokenizing."""
    path, figures = folder / "Q4_K_M.gguf", {}
    settings = {"protocol": "llama_cpp", "limit": CHUNKS}
    stages.perplexity(path, programs.MODEL, **settings | {"limit": 1})

    def ours():
        return timed(
            lambda: figures.update(ours=stages.perplexity(path, programs.MODEL, force=True, **settings).perplexity)
        )

    def theirs():
        return timed(lambda: figures.update(theirs=programs.perplexity(path, TEXT, CHUNKS, *THREADS)[0]))

    costs = interleaved(ours, theirs, rounds=2)
    if abs(figures["ours"] / figures["theirs"] - 1) > 0.005:
        raise RuntimeError(f"The perplexities differ: {figures}")
    row(f"The `llama_cpp` engine, SmolLM2-135M at Q4_K_M, {CHUNKS} chunks", "llama-perplexity", *costs, 0.9)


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
    verdict = "20×" if stored >= 20 * ours else "20×, missed"
    print(
        f"| That reference on disk, for all of WikiText-2 | its logits file | {ours / 1e6:,.0f} MB | "
        f"{stored / 1e6:,.0f} MB | {stored / ours:.1f}× | {verdict} | scaled from {CHUNKS} chunks |"
    )


def main():
    if not programs.ARE_INSTALLED:
        print("| GGUF files | llama-perplexity | | | | | skipped: llama.cpp's programs are not on the PATH |")
        return
    os.environ["LMSTAGES_DATA"] = str(CORPORA)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LMSTAGES_HOME"] = f"{folder}/home"
        programs.write_files(Path(folder))
        for benchmark in (one_file, comparison):
            if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
                benchmark(Path(folder))


if __name__ == "__main__":
    main()
