"""A plan's windows as a real `datasets.Dataset`, written block by block to an Arrow file and mapped from it."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, config
from numpy.lib.stride_tricks import sliding_window_view

from stages.util.files import atomic_file
from stages.util.ragged import Ragged
from stages.windows.plan import Plan

BLOCK = 1 << 19  # tokens in a record batch


def windows_dataset(
    tokens: Ragged, plan: Plan, width: int, columns: Mapping[str, str], pad_id: int = 0, folder: Path | None = None
) -> Any:
    """A chunker's windows, padded to `width`. `columns` gives the integer type of each wanted column of `_columns`.

    The file lies in `folder`, by default in the cache of `datasets`, and is named by all that decides its content.
    """
    digest = hashlib.sha256(repr((dict(columns), width, pad_id, tokens.values.dtype.str, len(plan))).encode())
    digest.update(np.stack([plan.start, plan.length, plan.score_from]).data)
    for start in range(0, len(tokens.values), BLOCK):
        digest.update(tokens.read(start, start + BLOCK).data)
    path = Path(folder or config.HF_DATASETS_CACHE) / "lmstages" / f"{digest.hexdigest()[:32]}.arrow"
    schema = pa.schema({name: pa.list_(pa.type_for_alias(dtype)) for name, dtype in columns.items()})
    rows = max(BLOCK // width, 1)

    def batches() -> Iterator[Any]:
        for first in range(0, len(plan), rows):
            block = _columns(tokens, plan[first : first + rows], width, columns, pad_id)
            yield pa.record_batch([lists(array) for array in block], schema)

    if not _holds(path, batches()):
        with atomic_file(path) as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in batches():
                writer.write_batch(batch)
    return Dataset.from_file(str(path))


def _holds(path: Path, batches: Iterator[Any]) -> bool:
    """Whether the file has exactly these batches. False if the file is missing, truncated or altered."""
    with suppress(OSError, ValueError, pa.ArrowException), pa.OSFile(str(path)) as file:
        for stored, batch in zip(pa.ipc.open_stream(file), batches, strict=True):
            stored.validate(full=True)
            if not stored.equals(batch):
                return False
        return True
    return False


def lists(rows: np.ndarray) -> Any:
    """A two-dimensional array as an Arrow column of lists."""
    return pa.ListArray.from_arrays(np.arange(len(rows) + 1) * rows.shape[1], rows.ravel())


def _columns(tokens: Ragged, plan: Plan, width: int, columns: Mapping[str, str], pad_id: int) -> list[np.ndarray]:
    first = int(plan.start[0])
    span = np.pad(tokens.read(first, int(plan.start[-1]) + width), (0, width)).astype(columns["input_ids"])
    ids = sliding_window_view(span, width)[plan.start - first]
    mask = np.ones(ids.shape, np.int8)
    if plan.length.min() < width:
        mask[np.arange(width) >= plan.length[:, None]] = 0
        ids[mask == 0] = pad_id
    arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    if "labels" in columns:
        arrays["labels"] = labels = ids.astype(columns["labels"])
        for overlap, length in set(zip(plan.score_from.tolist(), plan.length.tolist(), strict=True)):
            rows = (plan.score_from == overlap) & (plan.length == length)
            labels[rows, :overlap] = labels[rows, length:] = -100
    return [arrays[name].astype(dtype, copy=False) for name, dtype in columns.items()]
