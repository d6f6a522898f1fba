"""Tokenize the documents into one flat array of ids. C4 and RedPajama pass through, to be tokenized as drawn."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stages.config.schema import Config
from stages.corpus.sources import OWN_DATA
from stages.messages import UserError
from stages.pipeline.answered import join_replies
from stages.pipeline.records import Counts, Provenance, Runtime, TextFacts, TokenFacts
from stages.pipeline.segment_ids import write_segments
from stages.planning.context import Context
from stages.planning.datasets import (
    dataset_of,
    domain_names,
    evaluated_sources,
    evaluates_a_mixture,
    label_of,
    samples_replies,
)
from stages.planning.settings import bos_of, eval_draws, fill
from stages.planning.stage import BOTH_ROLES, Input, Stage, Step
from stages.tokens import given_ids
from stages.tokens.alignment import TokenEnds, in_tokens
from stages.tokens.encoder import write_tokens
from stages.tokens.passages import encode_passages
from stages.tokens.questions import write_choices
from stages.tokens.tokenizer import Tokenizer
from stages.util.keys import DERIVED
from stages.util.ragged import Ragged, RaggedWriter
from stages.util.segments import Segments
from stages.util.spans import Spans
from stages.windows import specials
from stages.windows.rows import DOCUMENT_SAMPLERS, ROW_SAMPLERS

_BLOCK = 1 << 22  # ids copied at once


@dataclass(frozen=True)
class Settings:
    encoding: str
    defer: bool
    specials_as_text: bool
    passage: str | None  # the rule that divides each document into a context and a target
    add_special_tokens: bool = field(metadata=DERIVED)
    sources: list[str] | None = None  # the names of a mixture's
    sampled: list[int] = field(default_factory=list, metadata=DERIVED)  # the sources that are prompts to be answered
    drops_repeats: bool = field(default=False, metadata=DERIVED)  # of the BOS or EOS that the text has already


@dataclass(frozen=True)
class Inputs:
    detokenize: Path
    tokenizer: Tokenizer
    sources: list[Path] = field(default_factory=list)  # the tokens of a mixture's sources
    replies: list[Path] = field(default_factory=list)  # of those that are `sampled`


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    source, data, tokenizer = inputs.detokenize / "data", out / "data", inputs.tokenizer
    if settings.sources:
        with tempfile.TemporaryDirectory(dir=out) as joined:
            folders = list(inputs.sources)
            for index, replies in zip(settings.sampled, inputs.replies, strict=True):
                folders[index] = join_replies(folders[index], replies, Path(joined, str(index)), runtime)
            provenance = join_sources(settings.sources, folders, data)
        return TokenFacts(tokenizer.vocab_size).save(out) | provenance.save(out)
    facts, spans = TextFacts.load(inputs.detokenize), Spans.open(source)
    if facts.chat and settings.specials_as_text:
        raise UserError("A chat template needs its special tokens to be read as such. Set specials_as_text=false.")
    options = {
        "add_special_tokens": settings.add_special_tokens and not facts.chat,  # a template writes its own
        "specials_as_text": settings.specials_as_text,
    }
    if (source / "original.npy").exists():
        runtime.link(source / "original.npy", data / "original.npy")
    provenance = replace(Provenance.load(inputs.detokenize), encoding=settings.encoding, tokenizer=tokenizer.digest)
    if settings.defer and not facts.ids and not spans:
        runtime.link_all(source, data)
        deferred = TokenFacts(tokenizer.vocab_size, True, options, settings.drops_repeats)
        return deferred.save(out) | provenance.save(out)

    if segments := Segments.open(source):
        written, in_text = write_segments(segments, tokenizer, options, facts.ids, settings.drops_repeats, out, runtime)
        encoding = given_ids.ENCODING if facts.ids else settings.encoding
        provenance = replace(provenance, encoding=encoding, tokens=written.size, special_tokens_in_text=in_text)
        return TokenFacts(tokenizer.vocab_size).save(out) | provenance.save(out)

    documents = Ragged.open(source)
    if facts.choices:
        starts, notes = write_choices(documents, tokenizer, options, data)
        spans.moved(lambda places: starts[np.searchsorted(documents.offsets, places)]).save(data)
        provenance = replace(provenance, tokens=len(Ragged.open(data).values), notes=provenance.notes + notes)
        return TokenFacts(tokenizer.vocab_size, has_choices=True).save(out) | provenance.save(out)
    if facts.ids:
        if settings.passage:
            raise UserError("The rows are ids, in which no last word can be found. Use another protocol.")
        given_ids.write(documents, tokenizer.vocab_size, data)
        provenance = replace(provenance, encoding=given_ids.ENCODING)
    elif settings.passage:
        texts = [documents.text(index) for index in range(len(documents))]
        tokens, context_lengths = encode_passages(tokenizer, texts, settings.passage, **options)
        _write(tokens, data)
        np.save(data / "context.npy", context_lengths)
    else:
        encoder = tokenizer.encoder(workers=runtime.executor.workers, **options)
        in_text = write_tokens(encoder, documents, data, runtime.executor)
        provenance = replace(provenance, special_tokens_in_text=in_text)
    if spans:
        ends_of = given_ids.token_ends if facts.ids else TokenEnds(tokenizer, **options)
        spans = in_tokens(spans, documents, Ragged.open(data), ends_of)
    if spans.openings is not None:  # `bos` asks for another BOS than the chat template's, or for none
        spans = specials.remove(spans.openings[:, 1] - 1, replace(spans, openings=None), data)
    elif settings.drops_repeats and options["add_special_tokens"] and not facts.ids:
        added = tokenizer.encoder(workers=runtime.executor.workers, **options).added_ids()
        spans = specials.remove(specials.repeats(Ragged.open(data), *added), spans, data)
    spans.save(data)
    provenance = replace(provenance, tokens=len(Ragged.open(data).values))
    return TokenFacts(tokenizer.vocab_size).save(out) | provenance.save(out)


def _write(tokens: Ragged, data: Path) -> None:
    with RaggedWriter(data, tokens.values.dtype) as writer:
        writer.write(tokens.values, tokens.offsets[1:])


def join_sources(names: list[str], folders: list[Path], data: Path) -> Provenance:
    """Write the documents of these tokenize folders one after another."""
    sources = [Ragged.open(folder / "data") for folder in folders]
    starts = np.cumsum([0, *(len(source.values) for source in sources)])[:-1]
    with RaggedWriter(data, sources[0].values.dtype) as writer:
        for source in sources:
            size = len(source.values)
            for start in range(0, size, _BLOCK):
                writer.write(source.read(start, start + _BLOCK))
            writer.write(source.values[:0], source.offsets[1:] - size)
    for name in ("original.npy", "context.npy"):  # these have an entry for each document
        if all((folder / "data" / name).exists() for folder in folders):
            np.save(data / name, np.concatenate([np.load(folder / "data" / name) for folder in folders]))
    spans, each = Spans.of_rows(starts, names, np.arange(len(names))), [Spans.open(one / "data") for one in folders]
    if any(own.replies is not None for own in each):  # a source without replies is scored whole
        whole = (np.array([[0, len(source.values)]]) for source in sources)
        replies = [
            all_of_it if own.replies is None else own.replies for own, all_of_it in zip(each, whole, strict=True)
        ]
        spans = replace(spans, replies=_joined(replies, starts))
    replace(spans, conversations=_joined([own.conversations for own in each], starts)).save(data)
    kinds = {name: "text" if own.replies is None else "replies" for name, own in zip(names, each, strict=True)}
    combined = Provenance.combined([Provenance.load(folder) for folder in folders])
    return replace(combined, tokens=writer.size, scored=kinds)


def _joined(each: Sequence[np.ndarray | None], starts: np.ndarray) -> np.ndarray | None:
    moved = [ranges + start for ranges, start in zip(each, starts, strict=True) if ranges is not None]
    return np.concatenate(moved) if moved else None


def settings_for(config: Config, role: str) -> Settings:
    dataset = dataset_of(config, role)
    common: dict[str, Any] = {
        "sources": None,
        "add_special_tokens": bos_of(config, role) == "tokenizer",
        "drops_repeats": dataset.source in OWN_DATA and not config.as_originals,
    }
    if samples_replies(config, role):
        common["passage"] = None
        return fill(Settings, config, role, defer=False, specials_as_text=bool(config.specials_as_text), **common)
    if role == "eval":
        return fill(Settings, config, role, defer=dataset.defer and eval_draws(config) is not None, **common)
    is_packed = config.chunker == "pack" and not config.eos_between
    needs_text = dataset.sampler == "characters"
    if needs_text and not is_packed:
        raise UserError("dataset.sampler=characters draws from the joined text. Leave out chunker and eos_between.")
    can_defer = dataset.sampler in (*DOCUMENT_SAMPLERS, *ROW_SAMPLERS) and is_packed
    return fill(
        Settings,
        config,
        role,
        defer=needs_text or (dataset.defer and can_defer and dataset.encoding == "tokenizer"),
        specials_as_text=bool(config.specials_as_text),
        passage=None,
        **common,
    )


def plan_step(context: Context, role: str) -> Step:
    if role == "eval" and evaluates_a_mixture(context.config):
        return _plan_mixture(context)
    context.require(f"detokenize@{role}")
    return context.new_step(f"tokenize@{role}", settings_for(context.config_for(role), role))


def _plan_mixture(context: Context) -> Step:
    all_overrides = evaluated_sources(context.config, context.overrides, context.models.seqlen("eval"))
    sources = list(map(context.of_source, all_overrides))
    steps = [source.require("tokenize@eval") for source in sources]
    datasets = [source.config.eval_dataset for source in sources]
    context.warnings += [
        f"In a mixture, all the rows of {label_of(dataset)} are evaluated, whatever its eval_draws and "
        "eval_windows say. Set budget to score fewer."
        for dataset in datasets
        if dataset.eval_draws or dataset.eval_windows
    ]
    sampled = [index for index, source in enumerate(sources) if samples_replies(source.config, "eval")]
    settings = replace(
        settings_for(context.config_for("eval"), "eval"), sources=domain_names(datasets), sampled=sampled
    )
    replies = [Input("replies", sources[index].require("replies@eval"), ("data",), repeated=True) for index in sampled]
    tokens = [Input("sources", step, ("data", "provenance.json"), repeated=True) for step in steps]
    return context.new_step("tokenize@eval", settings, tokens + replies)


STAGE = Stage(
    name="tokenize",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("tokenizer", "detokenize"),
    roles=BOTH_ROLES,
    per_role=True,
    libraries=("tokenizers",),
    keys=("specials_as_text", "dataset.defer"),
)
