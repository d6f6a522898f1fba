"""A chunk folder as a torch `Dataset`, and batches of it that can start from any step."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, Dataset, DistributedSampler, Sampler

from stages.export.manifests import DEFERRED, manifest_of
from stages.messages import UserError
from stages.pipeline.records import MixtureFacts
from stages.util.segments import open_documents
from stages.util.spans import Spans
from stages.windows import mixture
from stages.windows.chunkers import open_plan
from stages.windows.pieces import range_at
from stages.windows.plan import NO_PREFIX


class ChunkDataset(Dataset[dict[str, torch.Tensor]]):
    """Item `i` is window `i`: `input_ids`, `attention_mask` and unshifted `labels`, all int64 and of one length.

    Labels are -100 on padding and on tokens that are only context or were masked. Only that window is read.
    """

    def __init__(self, folder: Path | str) -> None:
        counts = manifest_of(folder, "chunk")["counts"]
        if reason := counts.get("unusable") or (counts.get("deferred") and DEFERRED):
            raise UserError(reason)
        self.folder = Path(folder).absolute()
        self.pad_id = counts["pad_id"]
        if "sources" in counts:
            taken = [source["windows"] for source in counts["sources"]]
            self._sources = [_Windows(MixtureFacts.source(self.folder, index)) for index in range(len(taken))]
            self._order: Any = mixture.order([len(one.plan) for one in self._sources], taken, counts["seed"])
        else:
            self._sources, self._order = [_Windows(self.folder / "data")], None
        self.width = max(counts.get("width", counts["seqlen"]), *(source.longest for source in self._sources))

    def __len__(self) -> int:
        return len(self._order[0] if self._order else self._sources[0].plan)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        source, number = (column[index] for column in self._order) if self._order else (0, index)
        item = self._sources[source].padded(number, self.width, self.pad_id)
        return {name: torch.from_numpy(column) for name, column in item.items()}

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the folder's path, so that a data loader's worker maps the files itself."""
        return type(self), (self.folder,)


class _Windows:
    """The windows of one corpus."""

    def __init__(self, data: Path) -> None:
        self.ids, self.plan, self.scored = open_documents(data).values, open_plan(data), Spans.open(data).replies
        self.longest = int((self.plan.length + (self.plan.prefix != NO_PREFIX)).max(initial=0))

    def padded(self, index: int, width: int, pad_id: int) -> dict[str, np.ndarray]:
        window, place = self.plan.window(self.ids, index), np.arange(width)
        ids = np.pad(window, (0, width - len(window)), constant_values=pad_id)
        real = place < len(window)
        scored = real & (place >= len(window) - self.plan.length[index] + self.plan.score_from[index])
        if self.scored is not None:
            first = self.plan.start[index] + self.plan.length[index] - len(window)
            scored &= range_at(first + place, self.scored) >= 0
        return {"input_ids": ids, "attention_mask": real.astype(np.int64), "labels": np.where(scored, ids, -100)}


class Steps(Sampler[list[int]]):
    """A `batch_sampler` for the steps from `start` up to `stop`, epoch after epoch, of full batches only.

    A step's batch depends on nothing but its number, so a resumed run sees what an unbroken one would have seen,
    and reads no window of the steps it skips.
    """

    def __init__(self, sampler: DistributedSampler, batch_size: int, *, start: int = 0, stop: int) -> None:
        if not 1 <= batch_size <= len(sampler):
            raise UserError(f"batch_size={batch_size} must be from 1 to this rank's {len(sampler)} windows.")
        if not 0 <= start <= stop:
            raise UserError(f"start={start} must be from 0 to stop={stop}.")
        self.sampler, self.batches = sampler, BatchSampler(sampler, batch_size, drop_last=True)
        self.start, self.stop = start, stop

    def __len__(self) -> int:
        return self.stop - self.start

    def __iter__(self) -> Iterator[list[int]]:
        per_epoch = len(self.batches)
        for epoch in range(self.start // per_epoch, math.ceil(self.stop / per_epoch)):
            self.sampler.set_epoch(epoch)
            first = epoch * per_epoch
            yield from islice(self.batches, max(self.start - first, 0), self.stop - first)
