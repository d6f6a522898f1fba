"""Draw the calibration samples, and write them as input_ids.npy and samples.pt."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stages.config.schema import Config
from stages.messages import UserError, in_units
from stages.pipeline.records import Counts, Provenance, Runtime, TokenFacts
from stages.pipeline.token_source import LazyTokens, TokenSource, open_tokens
from stages.planning.context import Context
from stages.planning.datasets import (
    label_of,
    source_overrides,
)
from stages.planning.settings import defining_values, fill
from stages.planning.stage import Input, Reasons, Stage, Step
from stages.tokens import given_ids
from stages.tokens.tokenizer import Tokenizer
from stages.util.keys import DERIVED
from stages.util.libraries import available_memory
from stages.util.ragged import Ragged
from stages.windows import samplers
from stages.windows.chunkers import open_plan
from stages.windows.grams import degeneracy
from stages.windows.plan import NO_PREFIX
from stages.windows.rows import DOCUMENT_SAMPLERS, ROW_SAMPLERS, SPLIT_SAMPLERS, UNEQUAL_SAMPLERS, Rows
from stages.windows.samplers import Rng, Samples, from_characters, interleave, unpadded, with_first_token

PREVIEW_TOKENS = 64
_BYTES_BESIDE_A_SAMPLE = 1000  # its entries in lists and in samples.pt's index


@dataclass(frozen=True)
class Settings:
    dataset: str  # its label
    sampler: str | None  # None for a mixture
    nsamples: int
    seqlen: int
    seed: int
    validation_samples: int | None = None
    sources: list[dict[str, Any]] | None = None  # each source's label and number of samples
    definition: dict[str, Any] = field(default_factory=dict, metadata=DERIVED)


@dataclass(frozen=True)
class Inputs:
    chunk: Path
    tokenizer: Tokenizer
    sources: list[Path] = field(default_factory=list)  # the samples of a mixture's sources


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    needed = settings.nsamples * (settings.seqlen * 8 + _BYTES_BESIDE_A_SAMPLE) * (2 if inputs.sources else 1)
    too_large = UserError(
        f"nsamples={settings.nsamples} of seqlen={settings.seqlen} takes about {in_units(needed)} of memory, which is "
        "more than is free. Draw fewer. To train on a whole corpus, use the chunk stage, which maps its files."
    )
    if needed > available_memory():
        raise too_large
    try:
        return _write_samples(settings, inputs, out, runtime)
    except MemoryError:
        raise too_large from None


def _write_samples(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    import torch

    if inputs.sources:
        ids = interleave([np.load(source / "input_ids.npy") for source in inputs.sources], settings.seed)
        provenance = Provenance.combined([Provenance.load(source) for source in inputs.sources])
        counts: Counts = {"sources": settings.sources, "skipped": provenance.skipped}
    else:
        rng = random.Random(settings.seed)
        ids, counts = draw(settings, inputs.chunk, lambda: inputs.tokenizer, runtime.unpacked.of, rng)
        provenance = Provenance.load(inputs.chunk)
        notes = provenance.notes + shortfall(counts, settings.nsamples)
        provenance = replace(provenance, skipped=counts["skipped"], notes=notes)
    if settings.validation_samples:
        ids, validation = np.split(ids, [settings.nsamples])
        np.save(out / "validation_ids.npy", validation)
    np.save(out / "input_ids.npy", ids)
    rows = unpadded(ids)
    lengths = np.array([len(row) for row in rows], np.int64)
    if settings.sampler in UNEQUAL_SAMPLERS or lengths.min() < settings.seqlen:
        np.save(out / "lengths.npy", lengths)
    if len(ids) != settings.nsamples:
        counts["samples"] = len(ids)
    torch.save([torch.tensor(row)[None] for row in rows], out / "samples.pt")
    (out / "backend.json").write_bytes(inputs.tokenizer.frozen.backend.encode())
    provenance = replace(provenance, notes=provenance.notes + degeneracy(ids))
    spelt = map(inputs.tokenizer.decoder().spell, rows[0][:PREVIEW_TOKENS].tolist())
    counts["preview"] = b"".join(spelt).decode(errors="replace")
    measured = provenance.for_definition() | {"eos_id": provenance.eos_id}
    return provenance.save(out) | counts | {"definition": settings.definition | measured}


def draw(
    settings: Settings, chunk: Path, tokenizer: Callable[[], Tokenizer], unpack: Callable[[Path], Path], rng: Rng
) -> Samples:
    """The samples of a chunk folder, then any for validation. The drop-in loaders call this with their own `rng`."""
    facts = TokenFacts.load(chunk)
    ids, counts = _draw(settings, chunk, open_tokens(chunk, tokenizer, unpack), tokenizer, rng)
    return with_first_token(ids, facts.bos_id) if facts.bos == "window" and facts.bos_id is not None else ids, counts


def _draw(
    settings: Settings, chunk: Path, tokens: TokenSource, tokenizer: Callable[[], Tokenizer], rng: Rng
) -> Samples:
    nsamples, seqlen = settings.nsamples, settings.seqlen
    if settings.sampler == "characters":
        if not isinstance(tokens, LazyTokens) or not isinstance(tokens.texts, Ragged):
            raise UserError("dataset.sampler=characters draws from text, but these rows are ids.")
        return from_characters(tokens.texts, tokens.encode, nsamples, seqlen, rng)
    if settings.sampler in ROW_SAMPLERS:
        provenance = Provenance.load(chunk)
        has_own_specials = provenance.chat or provenance.encoding == given_ids.ENCODING
        has_own_specials |= TokenFacts.load(chunk).bos != "tokenizer"
        _, closing = tokenizer().encoder(add_special_tokens=not has_own_specials).added_ids()
        with tokens.rows() as rows:
            return ROW_SAMPLERS[settings.sampler](replace(rows, closing=len(closing)), nsamples, seqlen, settings.seed)
    if settings.sampler in DOCUMENT_SAMPLERS:
        with tokens.rows() as rows:
            return _from_documents(settings, rows, rng)

    ids, skipped = tokens.all_ids().values, 0
    if settings.sampler == "stream":
        plan = samplers.from_stream(len(ids), nsamples, seqlen, rng)
    elif settings.sampler == "split_stream":
        plan = samplers.from_split_stream(len(ids), nsamples, settings.validation_samples or 0, seqlen, rng)
    else:
        chunks = open_plan(chunk / "data")
        plan = samplers.from_chunks(chunks, nsamples, seqlen, rng)
        skipped = int((chunks.length + (chunks.prefix != NO_PREFIX) != seqlen).sum())
    return samplers.gather(ids, plan, seqlen), {"skipped": skipped}


def shortfall(counts: Counts, nsamples: int) -> list[str]:
    """A warning if the sampler gave less than was asked for, as some of the originals do without a word."""
    if not counts.get("missing"):
        return []
    return [f"The sampler found only {nsamples - counts['missing']} usable rows or draws for nsamples={nsamples}."]


def _from_documents(settings: Settings, rows: Rows, rng: Rng) -> Samples:
    parts = [(rows, settings.nsamples)]
    if settings.sampler in SPLIT_SAMPLERS:
        rows = rows.shuffled(settings.seed) if settings.sampler == "split_shuffled_documents" else rows
        train, validation = np.split(np.arange(len(rows)), [int(len(rows) * samplers.TRAIN_SHARE)])
        parts = [
            (rows.in_order(train), settings.nsamples),
            (rows.in_order(validation), settings.validation_samples or 0),
        ]
    distinct = settings.sampler == "distinct_documents"
    options = {"distinct": distinct, "longer": not distinct and settings.sampler != "documents"}
    drawn = [
        samplers.from_documents(
            len(part),
            part.tokens_of,
            part.max_tokens,
            count,
            settings.seqlen,
            rng,
            **options,
            lengths_of=part.lengths_of,
        )
        for part, count in parts
    ]
    return np.concatenate([ids for ids, _ in drawn]), {"skipped": sum(counts["skipped"] for _, counts in drawn)}


def plan_step(context: Context, role: str) -> Step:
    config, seqlen = context.config, context.models.seqlen(role)
    samplers.check_size(config.nsamples, seqlen)
    settings = fill(Settings, config, role, dataset=label_of(config.dataset), seqlen=seqlen, sources=None)
    if config.dataset.source == "mixture":
        return _plan_mixture(context, settings)
    definition = context.definition("chunk@train", settings)
    labels = {"split": context.data(role).split, "recipe": config.recipe}
    return context.new_step("sample", replace(settings, definition=definition | labels))


def _plan_mixture(context: Context, settings: Settings) -> Step:
    all_overrides, warnings = source_overrides(context.config, context.overrides, settings.seqlen)
    context.warnings += warnings
    steps = [context.of_source(overrides).step("sample") for overrides in all_overrides]
    if reasons := [step.skip_reason for step in steps if step.skip_reason]:
        raise UserError(reasons[0])
    counts = [{"dataset": step.settings.dataset, "nsamples": step.settings.nsamples} for step in steps]
    settings = replace(settings, sampler=None, sources=counts)
    definition = defining_values([settings]) | {"sources": [step.settings.definition for step in steps]}
    samples = [Input("sources", step, ("input_ids.npy", "provenance.json"), repeated=True) for step in steps]
    return context.new_step("sample", replace(settings, definition=definition), samples)


def _ignores(config: Config) -> Reasons:
    keys = ["pad_id", "pad_to", "dataset.tokens", *["stride"] * (config.dataset.sampler != "chunks")]
    return [(key, "it is for the chunks that a model is trained on") for key in keys]


STAGE = Stage(
    name="sample",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("chunk",),
    roles=("train",),
    libraries=("tokenizers",),
    keys=("nsamples", "seed", "dataset.validation_samples"),
    ignores=_ignores,
)
