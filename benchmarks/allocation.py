"""The KL divergence of allocated GGUF files, as a share of that of the stock type of the same size.

python -m benchmarks.allocation FOLDER HUB_ID

FOLDER holds the model as BF16.gguf, and llama.cpp's programs are on the PATH. Files that are in FOLDER already are kept.
"""

import json
import subprocess
import sys
from pathlib import Path

from transformers import AutoTokenizer

import stages
from benchmarks.measure import CORPORA

CHUNKS, SEQLEN, BUDGET = 16, 512, 4096
# For each stock type, the simple rule of smaller embeddings: their type, and the stock types to try for the rest.
RULES = {"Q4_K_M": ("q4_K", ["Q5_K_S", "Q4_K_M"]), "Q3_K_M": ("q3_K", ["Q4_K_S", "IQ4_XS", "Q3_K_L", "Q3_K_M"])}
TEXTS = {
    "prose": {"dataset": "wikitext2"},
    "chat": {"dataset": CORPORA / "chat/oasst.messages.jsonl", "dataset.eval_split": "all", "protocol": "chat"},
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
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, errors="replace")


def quantized(path, *words):
    if not path.exists():
        *flags, stock = words
        folder = path.parent
        run("llama-quantize", "--imatrix", folder / "plain.gguf", *flags, folder / "BF16.gguf", folder / "new", stock)
        (folder / "new").rename(path)
    return path


def stock_files(folder, name):
    text, plain = folder / "calibration.txt", folder / "plain.gguf"
    if not plain.exists():
        write_calibration_text(text, name)
        run("llama-imatrix", "-m", folder / "BF16.gguf", "-f", text, "-o", plain, "-c", SEQLEN, "--no-ppl")
    return {stock: quantized(folder / f"{stock}.gguf", stock) for stock in RULES}
