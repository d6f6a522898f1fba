"""A mixture's sources as one text to evaluate on, in which each source is a domain."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from stages.pipeline.records import Provenance
from stages.ragged import Ragged, RaggedWriter
from stages.spans import Spans

_BLOCK = 1 << 22  # ids copied at once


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
    return replace(Provenance.combined([Provenance.load(folder) for folder in folders]), tokens=writer.size)


def _joined(each: Sequence[np.ndarray | None], starts: np.ndarray) -> np.ndarray | None:
    moved = [ranges + start for ranges, start in zip(each, starts, strict=True) if ranges is not None]
    return np.concatenate(moved) if moved else None
