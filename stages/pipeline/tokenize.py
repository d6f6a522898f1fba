"""Tokenize the documents into one flat array of ids. C4 and RedPajama pass through, to be tokenized as drawn."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from stages.messages import UserError
from stages.pipeline.joining import join_sources
from stages.pipeline.records import DERIVED, Counts, Provenance, TextFacts, TokenFacts
from stages.pipeline.runtime import Runtime
from stages.ragged import Ragged, RaggedWriter
from stages.spans import Spans
from stages.tokens import given_ids
from stages.tokens.alignment import TokenEnds, in_tokens
from stages.tokens.passages import encode_passages
from stages.tokens.tokenizer import Tokenizer
from stages.tokens.writer import write_tokens
from stages.windows import specials

LIBRARIES = ("tokenizers",)


@dataclass(frozen=True)
class Settings:
    encoding: str
    defer: bool
    specials_as_text: bool
    passage: str | None  # the rule that divides each document into a context and a target
    add_special_tokens: bool = field(metadata=DERIVED)
    sources: list[str] | None = None  # the names of a mixture's
    drops_repeats: bool = field(default=False, metadata=DERIVED)  # of the BOS or EOS that the text has already


@dataclass(frozen=True)
class Inputs:
    detokenize: Path
    tokenizer: Tokenizer
    sources: list[Path] = field(default_factory=list)  # the tokens of a mixture's sources


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    source, data, tokenizer = inputs.detokenize / "data", out / "data", inputs.tokenizer
    if settings.sources:
        provenance = join_sources(settings.sources, inputs.sources, data)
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

    documents = Ragged.open(source)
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
        spans = _remove(spans.openings[:, 1] - 1, replace(spans, openings=None), data)
    elif settings.drops_repeats and options["add_special_tokens"] and not facts.ids:
        added = tokenizer.encoder(workers=runtime.executor.workers, **options).added_ids()
        spans = _remove(specials.repeats(Ragged.open(data), *added), spans, data)
    spans.save(data)
    provenance = replace(provenance, tokens=len(Ragged.open(data).values))
    return TokenFacts(tokenizer.vocab_size).save(out) | provenance.save(out)


def _remove(positions: np.ndarray, spans: Spans, data: Path) -> Spans:
    if len(positions):
        spans = specials.Edit(positions).write(Ragged.open(data), spans, data.with_name("edited"))
        shutil.copytree(data.with_name("edited"), data, copy_function=shutil.move, dirs_exist_ok=True)
        data.with_name("edited").rmdir()
    return spans


def _write(tokens: Ragged, data: Path) -> None:
    with RaggedWriter(data, tokens.values.dtype) as writer:
        writer.write(tokens.values, tokens.offsets[1:])
