"""llama.cpp's own programs, and SmolLM2 quantized by them as docs/gguf.md does it."""

import os
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest

from stages.models.engines import llama_library
from tests.projects import command
from tests.scoring.ggufs import convert

MODEL = "HuggingFaceTB/SmolLM2-135M"
TYPES = ("Q8_0", "Q4_K_M", "IQ3_M")  # the last is made with an importance matrix
ARE_INSTALLED = all(map(shutil.which, ("llama-quantize", "llama-imatrix", "llama-perplexity")))
HAS_DRY_RUN = ARE_INSTALLED and b"--dry-run" in subprocess.run("llama-quantize", capture_output=True).stdout
NEEDS_SERVER = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on the PATH")
NEEDS_LIBRARY = pytest.mark.skipif(not llama_library(), reason="needs a build of llama.cpp with libllama")
LLAMA_ENGINES = [pytest.param("llama_cpp", marks=NEEDS_LIBRARY), pytest.param("llama_server", marks=NEEDS_SERVER)]


def run(*words):
    variables = os.environ | {"LLAMA_ARG_FLASH_ATTN": "1"}  # old builds have it off by default
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace", "env": variables}
    done = subprocess.run(list(map(str, words)), **options)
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


def write_companion(path, kind):
    """A GGUF file that goes with a model, such as a projector."""
    writer = gguf.GGUFWriter(path, "clip" if kind == "mmproj" else "")
    writer.add_type(kind)
    writer.add_tensor("values", np.ones(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def perplexity(model, text, chunks, *options):
    """llama.cpp logs on another thread, so a quick run may end before it has printed its figures."""
    logs = (run("llama-perplexity", "-m", model, "-f", text, "--chunks", chunks, *options) for _ in range(20))
    return next(filter(None, map(figures_in, logs)))


def figures_in(log):
    """The perplexity that llama-perplexity prints and, with --kl-divergence, the mean KL."""
    found = re.search(r"(?:Final estimate: PPL =|Mean PPL\(Q\) +:) +([\d.]+)", log)
    divergence = re.search(r"Mean +KLD: +([\d.]+)", log)
    return found and (float(found[1]), float(divergence[1]) if divergence else None)
