"""Joins prompts and their sampled replies into conversations."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from stages.pipeline.records import Provenance, Runtime, TokenFacts
from stages.util.files import digest_of
from stages.util.ragged import Ragged, RaggedWriter
from stages.util.spans import Spans


def join_replies(tokenize: Path, sampled: Path, out: Path, runtime: Runtime) -> Path:
    """Write a folder like `tokenize`, in which each prompt that was answered is followed by its reply."""
    replies = Ragged.open(sampled / "data")
    prompts, spans, count = Ragged.open(tokenize / "data"), Spans.open(tokenize / "data"), len(replies)
    with RaggedWriter(out / "data", prompts.values.dtype) as writer:
        for index in range(count):
            writer.write(prompts[index])
            writer.write(replies[index], [len(replies[index])])
    edges = prompts.offsets[: count + 1] + replies.offsets
    if spans.names:
        spans = Spans.of_rows(edges[:-1], spans.names, spans.domain_at(prompts.offsets[:count]))
    scored = np.stack([edges[1:] - replies.lengths, edges[1:]], 1)[replies.lengths > 0]
    replace(spans, replies=scored, conversations=np.stack([edges[:-1], edges[1:]], 1)).save(out / "data")
    TokenFacts.load(tokenize).save(out)
    provenance = Provenance.load(tokenize)
    text = digest_of([provenance.text, runtime.md5(out / "data/values.npy")])[:12]
    replace(provenance, text=text, tokens=writer.size, head_only=provenance.head_only or count < len(prompts)).save(out)
    return out
