"""The KL divergence of allocated GGUF files, as a share of that of the stock type of the same size.

python -m benchmarks.allocation FOLDER HUB_ID [allocated held simple]

FOLDER holds the model as BF16.gguf, and llama.cpp's programs are on the PATH. Files that are there already are kept.
"""

import json
import subprocess
import sys
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

import stages
from benchmarks.measure import CORPORA
from stages.result.comparison import totals
from stages.scoring.metrics import ratio_interval

CHUNKS, SEQLEN = 16, 512
# The simple rule for each stock type: smaller embeddings, and the largest of these types for the rest that still fits.
RULES = {
    "Q4_K_M": ("q4_K", ["Q5_K_M", "Q5_K_S", "Q4_K_M"]),
    "Q3_K_M": ("q3_K", ["Q4_K_M", "Q4_K_S", "IQ4_XS", "Q3_K_L", "Q3_K_M"]),
}
TEXTS = {
    "prose": {"dataset": "wikitext2", "seqlen": 256, "budget": 2048},
    "chat": {"dataset": CORPORA / "chat/oasst.messages.jsonl", "dataset.eval_split": "all", "protocol": "chat"}
    | {"seqlen": 256, "limit": 8},
}


def write_calibration_text(path, name):
    """Equal parts of four kinds of text, which make `CHUNKS` windows and a few tokens."""
    tasks = json.loads((CORPORA / "chat/self-instruct.alpaca.json").read_bytes())
    files = ("wikitext-2-raw/wiki.valid.raw", "exllamav2-cal/technical.utf8", "exllamav2-cal/multilingual.utf8")
    texts = [(CORPORA / file).read_text("utf-8")[:50_000] for file in files]
    texts.append("\n\n".join("\n".join(task.values()) for task in tasks)[:50_000])
    tokenizer = AutoTokenizer.from_pretrained(name)
    parts = [tokenizer.decode(tokenizer(text).input_ids[: CHUNKS * SEQLEN // 4 + 16]) for text in texts]
    path.write_text("\n\n".join(parts), "utf-8")


def run(*words):
    done = subprocess.run(list(map(str, words)), check=True, capture_output=True, errors="replace")
    return done.stdout + done.stderr


def quantize(folder, stock, *flags, to=None):
    """With no destination, the size in MiB that a dry run gives."""
    words = ["llama-quantize", "--imatrix", folder / "plain.gguf", *flags]
    if to is None:
        return float(run(*words, "--dry-run", folder / "BF16.gguf", stock).split("quant size  =")[1].split()[0])
    run(*words, folder / "BF16.gguf", folder / "unfinished", stock)
    return (folder / "unfinished").rename(to)


def file_of(kind, stock, folder, name):
    path, text = folder / f"{kind}-{stock}.gguf", folder / "calibration.txt"
    if not (folder / "plain.gguf").exists():
        write_calibration_text(text, name)
        flags = ["-o", folder / "unfinished.gguf", "-c", SEQLEN, "--no-ppl"]
        run("llama-imatrix", "-m", folder / "BF16.gguf", "-f", text, *flags)
        (folder / "unfinished.gguf").rename(folder / "plain.gguf")
    if path.exists():
        return path
    if kind == "stock":
        quantize(folder, stock, to=path)
    elif kind == "simple":
        suits_k_quants = AutoConfig.from_pretrained(name).hidden_size % 256 == 0
        flags = ["--token-embedding-type", RULES[stock][0] if suits_k_quants else "q4_0"]
        limit = quantize(folder, stock)
        quantize(
            folder, next(one for one in RULES[stock][1] if quantize(folder, one, *flags) <= limit), *flags, to=path
        )
    else:
        samples = {"dataset": {"path": text, "sampler": "chunks"}, "nsamples": CHUNKS, "seqlen": SEQLEN}
        held = "token_embd" if kind == "held" else None
        stages.allocate(
            folder / "BF16.gguf", reference=name, target_size=stock, keep_stock=held, quantize=path, **samples
        )
    return path


def share(result, stock):
    """With its paired 95% interval."""
    ours, theirs = (totals([one])["kl"].sums[0] for one in (result, stock))
    low, high = ratio_interval(ours, theirs)
    return f"{ours.sum() / theirs.sum():.2f} [{low:.2f}, {high:.2f}]"


def main(folder, name, *kinds):
    for stock in RULES:
        for kind in ("stock", *(kinds or ("allocated", "held", "simple"))):
            path = file_of(kind, stock, Path(folder).absolute(), name)
            results = [stages.perplexity(path, reference=name, **text) for text in TEXTS.values()]
            if kind == "stock":
                baselines, cells = results, [f"{result.kl_divergence:.4f}" for result in results]
            else:
                cells = list(map(share, results, baselines))
            print(
                f"| {name} | {stock} | {kind} | {path.stat().st_size / 1e6:.1f} MB | {' | '.join(cells)} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
