"""Files from the real llama-quantize, scored beside the real llama-perplexity."""

import itertools

import pytest

import stages
from tests.models import llama_programs as programs

CHUNKS = 8

pytestmark = [
    pytest.mark.runtimes,
    pytest.mark.skipif(not programs.ARE_INSTALLED, reason="needs llama.cpp's programs on the PATH"),
]


def test_perplexity_and_kl_divergence_are_llama_perplexity_s(corpora, work):
    """A build with BLAS unpacks the weights for a batch of 32 tokens or more, and uses its own kernels below that."""
    text, base = corpora / "wikitext-2-raw/wiki.test.raw", ["--kl-divergence-base", work / "logits"]
    programs.write_files(work)
    programs.perplexity(work / "F32.gguf", text, CHUNKS, *base)
    has_blas = "BLAS" in programs.run("llama-perplexity", "--list-devices")
    options = {"llama_cpp": ["-ub", "16"], "transformers": []} if has_blas else {"llama_cpp": []}
    for kind, engine in itertools.product(programs.TYPES, options):
        path, settings = work / f"{kind}.gguf", {"protocol": "llama_cpp", "limit": CHUNKS, "engine": engine}
        perplexity, kl = programs.perplexity(path, text, CHUNKS, *base, "--kl-divergence", *options[engine])
        ours = stages.perplexity(path, reference=programs.MODEL, **settings)
        print(f"{kind} {engine}: {ours.perplexity:.4f} for {perplexity:.4f}, KL {ours.kl_divergence:.5f} for {kl:.5f}")
        assert ours.perplexity == pytest.approx(perplexity, rel=0.005)
        assert ours.kl_divergence == pytest.approx(kl, rel=0.05, abs=0.001)
