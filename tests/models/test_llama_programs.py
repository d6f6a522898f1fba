"""Files from the real llama-quantize, scored beside the real llama-perplexity."""

import pytest

import stages
from tests.models import llama_programs as programs

CHUNKS = 4

pytestmark = [
    pytest.mark.runtimes,
    pytest.mark.skipif(not programs.ARE_INSTALLED, reason="needs llama.cpp's programs on the PATH"),
]


def test_perplexity_and_kl_divergence_are_llama_perplexity_s(corpora, work):
    text, base = corpora / "wikitext-2-raw/wiki.test.raw", ["--kl-divergence-base", work / "logits"]
    programs.write_files(work)
    programs.perplexity(work / "F32.gguf", text, CHUNKS, *base)
    for kind, kv_cache in [*((kind, "f16") for kind in programs.TYPES), ("Q4_K_M", "q4_0")]:
        path, cache = work / f"{kind}.gguf", ["-ctk", kv_cache, "-ctv", kv_cache]
        perplexity, kl = programs.perplexity(path, text, CHUNKS, *base, "--kl-divergence", *cache)
        settings = {"protocol": "llama_cpp", "limit": CHUNKS, "engine": "llama_cpp", "kv_cache": kv_cache}
        ours = stages.perplexity(path, programs.MODEL, reference=work / "F32.gguf", **settings)
        print(f"{kind} {kv_cache} {ours.perplexity:.4f} for {perplexity:.4f}, KL {ours.kl_divergence:.5f} for {kl:.5f}")
        assert ours.perplexity == pytest.approx(perplexity, rel=1e-4)
        assert ours.kl_divergence == pytest.approx(kl, rel=0.02)
