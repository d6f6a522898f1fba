"""Writes the importance matrix that llama-quantize reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stages.allocation.parts import Part

FILE = "imatrix.gguf"
FEW_TOKENS = 32  # an expert that so many tokens reached is trusted as much as the mean of its layer's experts
_FLOOR = 1e-6  # of a row's mean. The IQ quantizers fail on a block whose importance is zero throughout


class Entry(NamedTuple):
    means: np.ndarray  # [experts, columns]
    counts: np.ndarray  # [experts]

    @classmethod
    def uniform(cls, experts: int, columns: int) -> "Entry":
        return cls(np.ones((experts, columns), np.float32), np.ones(experts))


def entry_of(part: Part, weighting: bool) -> Entry:
    """The importance of each column, on the scale of the inputs' mean square."""
    matrix, counts = part.matrix, np.maximum(part.matrix.tokens, 1)
    sums = (matrix.columns if weighting else matrix.plain).astype(np.float64)
    is_reached = sums.sum(1) > 0
    if not is_reached.any():
        return Entry.uniform(*sums.shape)
    shares = sums / np.where(is_reached, sums.mean(1), 1)[:, None]
    trust = np.where(is_reached, counts / (counts + FEW_TOKENS) if weighting else 1.0, 0)[:, None]
    shares = trust * shares + (1 - trust) * shares[is_reached].mean(0)
    shares = np.maximum(shares, _FLOOR) if weighting else np.where(shares > 0, shares, _FLOOR)
    scale = np.where(matrix.plain.any(1), matrix.plain.mean(1) / counts, 1)[:, None]
    return Entry((shares * scale)[:, part.columns].astype(np.float32), counts)


def write_imatrix(path: Path, entries: Mapping[str, Entry], samples: Mapping[str, Any]) -> None:
    """`samples` has the `dataset`, `nsamples` and `seqlen`, which llama-quantize copies into its output."""
    from gguf import GGUFWriter

    writer = GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [samples["dataset"]])
    writer.add_uint32("imatrix.chunk_count", samples["nsamples"])
    writer.add_uint32("imatrix.chunk_size", samples["seqlen"])
    for name, (means, counts) in sorted(entries.items()):
        writer.add_tensor(f"{name}.in_sum2", (means * counts[:, None]).astype(np.float32, order="C"))
        writer.add_tensor(f"{name}.counts", counts[:, None].astype(np.float32))
    finish(writer)


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
