"""A mixture's sources as one text to evaluate on, in which each source is a domain."""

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
    spans = Spans.of_rows(starts, names, np.arange(len(names)))
    replies = [Spans.open(folder / "data").replies for folder in folders]
    if replies[0] is not None:
        spans = replace(
            spans, replies=np.concatenate([one + start for one, start in zip(replies, starts, strict=True)])
        )
    spans.save(data)
    return replace(Provenance.combined([Provenance.load(folder) for folder in folders]), tokens=writer.size)
