"""Draw the calibration samples, and write them as input_ids.npy and samples.pt."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stages.files import digest_of
from stages.pipeline.records import DERIVED, Counts, Provenance
from stages.pipeline.runtime import Runtime
from stages.pipeline.token_source import Samples, open_tokens
from stages.tokens.tokenizer import Tokenizer
from stages.windows import samplers
from stages.windows.mixture import interleave
from stages.windows.plan import Plan

LIBRARIES = ("tokenizers", "torch")


@dataclass(frozen=True)
class Settings:
    dataset: str  # its label
    sampler: str | None  # None for a mixture
    nsamples: int
    seqlen: int
    seed: int
    sources: list[dict[str, Any]] | None = None  # each source's label and number of samples
    definition: dict[str, Any] = field(default_factory=dict, metadata=DERIVED)


@dataclass(frozen=True)
class Inputs:
    chunk: Path
    tokenizer: Tokenizer
    sources: list[Path] = field(default_factory=list)  # the samples of a mixture's sources


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    import torch

    if inputs.sources:
        ids = interleave([np.load(source / "input_ids.npy") for source in inputs.sources], settings.seed)
        provenance = _combine([Provenance.load(source) for source in inputs.sources])
        counts: Counts = {"sources": settings.sources, "skipped": provenance.skipped}
    else:
        ids, counts = draw(settings, inputs.chunk, lambda: inputs.tokenizer, random.Random(settings.seed))
        provenance = replace(Provenance.load(inputs.chunk), skipped=counts["skipped"])
    np.save(out / "input_ids.npy", ids)
    with (out / "samples.pt").open("wb") as file:
        torch.save([torch.tensor(row) for row in ids[:, None]], file)
    (out / "backend.json").write_bytes(inputs.tokenizer.frozen.backend.encode())
    measured = provenance.for_definition() | {"eos_id": provenance.eos_id}
    return provenance.save(out) | counts | {"definition": settings.definition | measured}


def draw(settings: Settings, chunk: Path, tokenizer: Callable[[], Tokenizer], rng: samplers.Rng) -> Samples:
    """The samples of a chunk folder. The drop-in loaders call this with their own random generator."""
    tokens, nsamples, seqlen = open_tokens(chunk, tokenizer), settings.nsamples, settings.seqlen
    if settings.sampler in ("documents", "long_documents"):
        return tokens.draw_from_documents(nsamples, seqlen, rng, longer=settings.sampler == "long_documents")
    ids = tokens.all_ids().values
    if settings.sampler == "stream":
        return samplers.gather(ids, samplers.from_stream(len(ids), nsamples, seqlen, rng), seqlen), {"skipped": 0}
    chunks = Plan.open(chunk / "data/plan.npy")
    plan = samplers.from_chunks(chunks, nsamples, seqlen, rng)
    return samplers.gather(ids, plan, seqlen), {"skipped": int((chunks.length != seqlen).sum())}


def _combine(sources: list[Provenance]) -> Provenance:
    return Provenance(
        canonical=all(source.canonical for source in sources),
        notes=[note for source in sources for note in source.notes],
        empty_rows=sum(source.empty_rows for source in sources),
        null_rows=sum(source.null_rows for source in sources),
        text=digest_of([source.text for source in sources])[:12],
        tokenizer=sources[0].tokenizer,
        eos_id=sources[0].eos_id,
        skipped=sum(source.skipped for source in sources),
    )
