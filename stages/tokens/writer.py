"""Tokenizing a corpus onto disk, one shard at a time, so that memory stays flat and a killed run resumes."""

from collections import Counter
from functools import partial
from pathlib import Path

from stages.executor import Arrays, Executor
from stages.messages import progress
from stages.ragged import Ragged, RaggedWriter
from stages.tokens.encoder import Encoder
from stages.tokens.shards import Shard


def write_tokens(encoder: Encoder, documents: Ragged, out: Path, executor: Executor) -> dict[str, int]:
    """Write each document's ids into `out`. Returns how often each special token was spelt in the text."""
    return encoder.with_fallback(partial(_write, encoder, documents, encoder.shards(documents), out, executor))


def _write(encoder: Encoder, documents: Ragged, shards: list[Shard], out: Path, executor: Executor) -> dict[str, int]:
    # The engine is part of each checkpoint's name, so that the fallback reuses nothing that the fast engine made.
    tasks = [(shard, encoder.use_fast_engine) for shard in shards]
    specials: Counter[int] = Counter()
    with RaggedWriter(out, encoder.dtype) as writer, progress("Tokenizing", len(documents.values), "B") as bar:
        for shard, part in zip(shards, executor.map(partial(_encode, encoder, documents), tasks), strict=True):
            writer.write(part["ids"], part["ends"])
            specials.update(part["specials"].tolist())
            bar.update(shard.stop - shard.start)
    names = encoder.special_tokens()
    return {names[token_id]: count for token_id, count in sorted(specials.items())}


def _encode(encoder: Encoder, documents: Ragged, task: tuple[Shard, bool]) -> Arrays:
    return encoder.encode_shard(documents, task[0])
