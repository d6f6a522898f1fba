"""Tokenize the documents into one flat array of ids. C4 and RedPajama pass through, to be tokenized as drawn."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from stages.messages import UserError
from stages.pipeline.records import DERIVED, Counts, Provenance, TextFacts, TokenFacts
from stages.pipeline.runtime import Runtime
from stages.ragged import Ragged, RaggedWriter
from stages.tokens.passages import encode_passages
from stages.tokens.tokenizer import Tokenizer
from stages.tokens.writer import write_tokens

LIBRARIES = ("tokenizers",)


@dataclass(frozen=True)
class Settings:
    encoding: str
    defer: bool
    specials_as_text: bool
    passage: str | None  # the rule that divides each document into a context and a target
    add_special_tokens: bool = field(metadata=DERIVED)


@dataclass(frozen=True)
class Inputs:
    detokenize: Path
    tokenizer: Tokenizer


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    source, data, tokenizer = inputs.detokenize / "data", out / "data", inputs.tokenizer
    is_chat = TextFacts.load(inputs.detokenize).chat
    if is_chat and settings.specials_as_text:
        raise UserError("A chat template needs its special tokens to be read as such. Set specials_as_text=false.")
    options = {
        "add_special_tokens": settings.add_special_tokens and not is_chat,  # a template writes its own
        "specials_as_text": settings.specials_as_text,
    }
    if (source / "original.npy").exists():
        runtime.link(source / "original.npy", data / "original.npy")
    provenance = replace(Provenance.load(inputs.detokenize), encoding=settings.encoding, tokenizer=tokenizer.digest)
    if settings.defer:
        runtime.link_all(source, data)
        facts = TokenFacts(tokenizer.vocab_size, deferred=True, encoder=options)
        return facts.save(out) | provenance.save(out)

    documents = Ragged.open(source)
    if settings.passage:
        texts = [documents.text(index) for index in range(len(documents))]
        tokens, context_lengths = encode_passages(tokenizer, texts, settings.passage, **options)
        with RaggedWriter(data, tokens.values.dtype) as writer:
            writer.write(tokens.values, tokens.offsets[1:])
        np.save(data / "context.npy", context_lengths)
    else:
        encoder = tokenizer.encoder(workers=runtime.executor.workers, **options)
        specials = write_tokens(encoder, documents, data, runtime.executor)
        provenance = replace(provenance, special_tokens_in_text=specials)
    provenance = replace(provenance, tokens=len(Ragged.open(data).values))
    return TokenFacts(tokenizer.vocab_size).save(out) | provenance.save(out)
