"""A corpus as shards of bounded size, which depend on the text and the tokenizer but never on the workers."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from stages.messages import warn
from stages.util.ragged import Ragged

SHARD_BYTES = 1 << 23
SHARD_DOCUMENTS = 1 << 16
_SEARCH = 1 << 16  # bytes read at a time in search of a cut


class CutFinder(Protocol):
    @property
    def can_cut(self) -> bool: ...

    def first(self, data: bytes, start: int, stop: int) -> int | None:
        """The first place in `data[start:stop]` where a cut leaves the ids unchanged."""


class Shard(NamedTuple):
    """Bytes `start` to `stop`. Documents `first` to `last - 1` end in it, and document `last` may begin in it."""

    first: int
    last: int
    start: int
    stop: int


def shards(documents: Ragged, cutter: CutFinder | None) -> Iterator[Shard]:
    offsets = documents.offsets
    first, start = 0, int(offsets[0])
    while first < len(documents):
        last = min(int(np.searchsorted(offsets, start + SHARD_BYTES, "right")) - 1, first + SHARD_DOCUMENTS)
        if last > first:
            shard = Shard(first, last, start, int(offsets[last]))
        else:
            shard = _shard_of_long_document(documents, cutter, first, start)
        yield shard
        first, start = shard.last, shard.stop


def shards_between(document: Ragged, cutter: CutFinder | None, start: int, stop: int) -> list[Shard]:
    """The shards of a single document from its start or a cut, up to a later cut or its end."""
    found: list[Shard] = []
    while stop - start > SHARD_BYTES and (shard := _shard_of_long_document(document, cutter, 0, start)).stop < stop:
        found.append(shard)
        start = shard.stop
    return [*found, Shard(0, int(stop == len(document.values)), start, stop)]


def _shard_of_long_document(documents: Ragged, cutter: CutFinder | None, document: int, start: int) -> Shard:
    """The next shard of a document whose remainder is larger than a shard."""
    end = int(documents.offsets[document + 1])
    shard = Shard(document, document + 1, start, end)
    if cutter is not None and cutter.can_cut:
        cut = find_cut(documents, cutter, start + SHARD_BYTES, end)
        if cut is not None:
            shard = Shard(document, document, start, cut)
        if shard.stop - start <= 2 * SHARD_BYTES:
            return shard
    warn(
        f"{(shard.stop - start) / 1e6:.0f} MB of document {document} go to the tokenizer at once, which may take "
        "150 times as much memory: no place in them is known where a cut leaves this tokenizer's ids "
        "unchanged. If memory runs out, use shorter documents (dataset.documents=rows)."
    )
    return shard


def find_cut(documents: Ragged, cutter: CutFinder, start: int, stop: int) -> int | None:
    for position in range(start, stop, _SEARCH):
        data = documents.read(position, min(position + _SEARCH, stop)).tobytes()
        if (cut := cutter.first(data, 1, len(data))) is not None:
            return position + cut
    return None
