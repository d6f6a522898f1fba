"""Cutting token streams into windows for training.

In these plans `score_from` is the number of leading tokens that the window before holds too, whose labels are -100.
"""

import random
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from stages.messages import UserError
from stages.util.files import json_bytes, read_json
from stages.util.ragged import Ragged
from stages.util.segments import open_documents
from stages.windows.plan import Plan, ceil_divide, numbered

CHUNKERS = ("pack", "documents", "mistral_auto", "mistral_indexed", "glm")
MISTRAL_GROUP = 1000  # rows that Mistral's loaders concatenate at a time; each group loses its remainder
BLOCK = 1 << 22  # tokens copied at a time
RULE = "plan.json"
Item = TypeVar("Item")


@dataclass(frozen=True)
class Rule:
    """How a corpus is cut. One in segments stores this in place of its plan, all of which a new file would change."""

    chunker: str
    seqlen: int
    stride: int | None
    prefix: int | None  # the token that opens each window, and counts towards `seqlen`

    def apply(self, offsets: np.ndarray) -> tuple[Plan, dict[str, int]]:
        if self.prefix is None:
            return chunk(offsets, self.chunker, self.seqlen, self.stride)
        plan, counts = chunk(offsets, self.chunker, self.seqlen - 1, self.stride and min(self.stride, self.seqlen - 1))
        return replace(plan, prefix=np.full(len(plan), self.prefix)), counts

    def save(self, data: Path) -> None:
        (data / RULE).write_bytes(json_bytes(asdict(self)))


def open_plan(data: Path) -> Plan:
    """The windows of a chunk folder's `data/`, in either layout."""
    if (data / RULE).exists():
        return Rule(**read_json(data / RULE)).apply(open_documents(data).offsets)[0]
    return Plan.open(data / "plan.npy")


def chunk(
    offsets: np.ndarray, chunker: str, seqlen: int, stride: int | None = None, *, shards: int = 1
) -> tuple[Plan, dict[str, int]]:
    """The windows of the documents at `offsets`, and how many tokens are in none of them.

    `shards` is the number of processes among which Mistral's `get_auto_dataset` divided the rows before grouping them.
    """
    size = seqlen - 1 if chunker == "glm" else seqlen
    if size < 1:
        raise UserError(f"seqlen={seqlen} leaves no room for a token. Raise it.")
    stride = size if stride is None else stride
    if not 1 <= stride <= seqlen:
        raise UserError(f"stride={stride} must be from 1 to seqlen={seqlen}: a longer one would pass over tokens.")

    offsets = np.asarray(offsets)
    if chunker == "pack":
        plan = _full(offsets[[0, -1]], size, stride)
    elif chunker == "mistral_auto":
        plan = _full(offsets[_groups(len(offsets) - 1, shards)], size, stride)
    elif chunker == "mistral_indexed":
        plan = _indexed(offsets[_groups(len(offsets) - 1, 1)], size, stride)
    else:
        plan = covering(offsets, size, stride)
        plan = plan[plan.length > 0]
    return plan, {"windows": len(plan), "tokens_dropped": int(offsets[-1] - offsets[0] - plan.scored.sum())}


def covering(offsets: np.ndarray, size: int, stride: int) -> Plan:
    """Windows of each document until one reaches its end, as GLM cuts them. An empty document has an empty window."""
    beyond_first = np.maximum(np.diff(offsets) - size, 0)
    return _strided(offsets, ceil_divide(beyond_first, stride) + 1, size, stride)


def separated(
    tokens: Ragged, places: np.ndarray, token: int, dtype: DTypeLike
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids in blocks, with `token` put in at each of the sorted `places`, and where in each block those end."""
    done = 0
    for start in range(0, max(len(tokens.values), 1), BLOCK):
        inside = places[done : np.searchsorted(places, start + BLOCK, "right")] - start
        block = tokens.read(start, start + BLOCK).astype(dtype)
        yield np.insert(block, inside, token), inside + np.arange(1, len(inside) + 1)
        done += len(inside)


def _full(bounds: np.ndarray, size: int, stride: int) -> Plan:
    return _strided(bounds, (np.diff(bounds) - size) // stride + 1, size, stride)


def _indexed(bounds: np.ndarray, size: int, stride: int) -> Plan:
    """Mistral's IndexedDataset takes the overlap off twice, or keeps a short window if the stride divides the text."""
    lengths = np.diff(bounds)
    rounded = np.where(lengths % stride, (lengths - size + stride) // stride * stride, lengths)
    return _strided(bounds, ceil_divide(rounded - size + stride, stride), size, stride)


def _strided(bounds: np.ndarray, counts: np.ndarray, size: int, stride: int) -> Plan:
    """`counts[i]` windows, `stride` apart, in the span from `bounds[i]` to `bounds[i + 1]`."""
    counts = np.maximum(counts, 0)
    span, place = numbered(counts)
    start = bounds[span] + place * stride
    length = np.clip(bounds[span + 1] - start, 0, size)
    return Plan.of(start, length, np.where(place > 0, max(size - stride, 0), 0), group=span)


def _groups(rows: int, shards: int) -> np.ndarray:
    """The row numbers that bound the batches of `datasets.Dataset.map(batched=True, num_proc=shards)`."""
    size, larger = divmod(rows, shards)
    edges = [shard * size + min(shard, larger) for shard in range(shards + 1)]
    starts = [np.arange(first, last, MISTRAL_GROUP) for first, last in zip(edges, edges[1:], strict=False)]
    return np.concatenate([*starts, [rows]])


def buffered(items: Iterable[Item], seed: int, size: int) -> Iterator[Item]:
    """`items` through a buffer of `size` slots, in the order of Mistral's seeded shuffler."""
    rng = random.Random(seed)
    stream = iter(items)
    buffer = list(islice(stream, size))
    for item in stream:
        slot = rng.randint(0, size - 1)
        yield buffer[slot]
        buffer[slot] = item
    rng.shuffle(buffer)
    yield from reversed(buffer)
