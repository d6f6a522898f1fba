"""Samplers that take rows from their start, in a shuffled order: those of llm-awq, SmoothQuant and their like."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from stages.messages import UserError
from stages.windows.samplers import Samples, check_size, padded

MAX_PACKED_ROW = 512  # llm-awq's, whatever the size of its blocks


@dataclass(frozen=True)
class Rows:
    """A corpus's documents as ids. A document may be tokenized only when it is asked for."""

    tokens_of: Callable[[int], np.ndarray]
    max_tokens: np.ndarray  # an upper bound on each one's length
    closing: int = 0  # tokens, such as EOS, that the tokenizer puts at the end of each and keeps when it truncates
    lengths_of: Callable[[np.ndarray], np.ndarray] | None = None  # counts the tokens of many at once

    def __len__(self) -> int:
        return len(self.max_tokens)

    def in_order(self, order: np.ndarray) -> "Rows":
        count = self.lengths_of
        lengths_of = (lambda some: count(order[some])) if count else None
        return Rows(lambda index: self.tokens_of(int(order[index])), self.max_tokens[order], self.closing, lengths_of)

    def shuffled(self, seed: int) -> "Rows":
        """The rows in the order that `datasets.Dataset.shuffle(seed=seed)` gives."""
        return self.in_order(np.random.default_rng(seed).permutation(len(self)))

    def truncated(self, index: int, seqlen: int) -> np.ndarray:
        ids = self.tokens_of(index)
        if len(ids) <= seqlen:
            return ids
        kept = min(self.closing, seqlen)
        return np.concatenate([ids[: seqlen - kept], ids[len(ids) - kept :]])


def shuffled_rows(rows: Rows, nsamples: int, seqlen: int, seed: int) -> Samples:
    """SmoothQuant: the first rows after shuffling, each cut to `seqlen` or left shorter."""
    return _as_they_are(rows.shuffled(seed), nsamples, seqlen)


def first_rows(rows: Rows, nsamples: int, seqlen: int, seed: int) -> Samples:
    """llm-compressor: the first rows of the corpus, so that the seed changes only their order."""
    head = rows.in_order(np.arange(min(nsamples, len(rows))))
    return _as_they_are(head.shuffled(seed), nsamples, seqlen)


def document_heads(rows: Rows, nsamples: int, seqlen: int, seed: int) -> Samples:
    """auto-round: the first `seqlen` tokens of shuffled rows that have as many, and do not mostly repeat one."""
    rows = rows.shuffled(seed)

    def heads() -> Iterator[tuple[int, np.ndarray]]:
        for index in np.flatnonzero(rows.max_tokens >= seqlen).tolist():
            ids = rows.truncated(index, seqlen)
            if len(ids) == seqlen and (seqlen <= 2 or np.count_nonzero(ids == ids[-1]) <= seqlen // 2):
                yield index, ids

    kept, counts = _take(heads(), nsamples, seqlen, f"has seqlen={seqlen} tokens that are not mostly one id")
    return padded(kept, seqlen), counts


def packed_rows(rows: Rows, nsamples: int, seqlen: int, seed: int) -> Samples:
    """llm-awq: `nsamples` short rows, after shuffling, are joined and cut into as many whole samples as they fill."""
    rows = rows.shuffled(seed)
    every = ((index, rows.tokens_of(index)) for index in range(len(rows)))
    short = ((index, ids) for index, ids in every if 0 < len(ids) <= MAX_PACKED_ROW)
    kept, counts = _take(short, nsamples, seqlen, f"has from 1 to {MAX_PACKED_ROW} tokens")
    stream = np.concatenate([np.empty(0, np.int64), *kept])
    if kept and len(stream) < seqlen:
        raise UserError(f"{len(kept)} rows have {len(stream)} tokens, fewer than seqlen={seqlen}. Raise nsamples.")
    return stream[: len(stream) // seqlen * seqlen].reshape(-1, seqlen), counts


ROW_SAMPLERS = {sampler.__name__: sampler for sampler in (shuffled_rows, first_rows, document_heads, packed_rows)}


JOINED_SAMPLERS = ("stream", "split_stream", "characters")  # draw from the rows joined into one text
DOCUMENT_SAMPLERS = ("documents", "long_documents", "distinct_documents", "split_documents", "split_shuffled_documents")
SAMPLERS = (*JOINED_SAMPLERS, "chunks", *DOCUMENT_SAMPLERS, *ROW_SAMPLERS)
SPLIT_SAMPLERS = tuple(name for name in SAMPLERS if name.startswith("split_"))  # can draw validation samples too
UNEQUAL_SAMPLERS = ("shuffled_rows", "first_rows")  # leave a short row short


def _as_they_are(rows: Rows, nsamples: int, seqlen: int) -> Samples:
    every = ((index, rows.truncated(index, seqlen)) for index in range(len(rows)))
    kept, counts = _take(((index, ids) for index, ids in every if len(ids)), nsamples, seqlen, "has any token")
    return padded(kept, seqlen), counts


def _take(
    candidates: Iterable[tuple[int, np.ndarray]], nsamples: int, seqlen: int, condition: str
) -> tuple[list[np.ndarray], dict[str, int]]:
    """The first `nsamples` candidates, each of which comes with its place among the rows."""
    check_size(nsamples, seqlen)
    taken = list(islice(candidates, nsamples))
    if nsamples and not taken:
        raise UserError(f"No row {condition}. Use another dataset, another seqlen or another dataset.sampler.")
    passed = taken[-1][0] + 1 if taken else 0
    return [ids for _, ids in taken], {"skipped": passed - len(taken), "missing": nsamples - len(taken)}
