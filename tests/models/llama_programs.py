"""llama.cpp's own programs, and SmolLM2 quantized by them as docs/gguf.md does it."""

import re
import shutil
import subprocess

import pytest

from tests.projects import command
from tests.scoring.ggufs import convert

MODEL = "HuggingFaceTB/SmolLM2-135M"
TYPES = ("Q8_0", "Q4_K_M", "IQ3_M")  # the last is made with an importance matrix
ARE_INSTALLED = all(map(shutil.which, ("llama-quantize", "llama-imatrix", "llama-perplexity")))
NEEDS_SERVER = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on the PATH")
LLAMA_ENGINES = [
    pytest.param("llama_cpp", marks=pytest.mark.runtimes),
    pytest.param("llama_server", marks=NEEDS_SERVER),
]


def run(*words):
    done = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    return done.stdout


def write_files(folder):
    """F32.gguf, which holds the original's weights exactly, and a file of each type."""
    original, text, matrix = folder / "F32.gguf", folder / "calibration.txt", folder / "imatrix.gguf"
    convert(MODEL, original, pre="smollm")
    command("export", "text", text, f"model={MODEL}", "dataset=ptb_new", "nsamples=8", "seqlen=512")
    run("llama-imatrix", "-m", original, "-f", text, "-o", matrix)
    for kind in TYPES:
        run(
            "llama-quantize",
            *(["--imatrix", matrix] if kind == TYPES[-1] else []),
            original,
            folder / f"{kind}.gguf",
            kind,
        )


def perplexity(model, text, chunks, *options):
    """The perplexity that llama-perplexity prints and, with --kl-divergence, the mean KL."""
    log = run("llama-perplexity", "-m", model, "-f", text, "--chunks", chunks, *options)
    found = re.search(r"(?:Final estimate: PPL =|Mean PPL\(Q\) +:) +([\d.]+)", log)
    divergence = re.search(r"Mean +KLD: +([\d.]+)", log)
    return float(found[1]), float(divergence[1]) if divergence else None
