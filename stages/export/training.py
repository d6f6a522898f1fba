"""A chunk folder as a torch `Dataset`, and batches of it that can start from any step."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import BatchSampler, Dataset, DistributedSampler, Sampler

from stages.export.manifests import DEFERRED, manifest_of
from stages.messages import UserError
from stages.util.ragged import Ragged
from stages.util.spans import Spans
from stages.windows.pieces import range_at
from stages.windows.plan import NO_PREFIX, Plan


class ChunkDataset(Dataset[dict[str, torch.Tensor]]):
    """Item `i` is window `i`: `input_ids`, `attention_mask` and unshifted `labels`, all int64 and of one length.

    Labels are -100 on padding and on tokens that are only context or were masked. The files are mapped, never loaded.
    """

    def __init__(self, folder: Path | str) -> None:
        counts = manifest_of(folder, "chunk")["counts"]
        if counts.get("deferred"):
            raise UserError(DEFERRED)
        self.folder = Path(folder).absolute()
        self.ids = Ragged.open(self.folder / "data").values
        self.plan = Plan.open(self.folder / "data/plan.npy")
        self.scored = Spans.open(self.folder / "data").replies
        self.pad_id = counts["pad_id"]
        longest = int((self.plan.length + (self.plan.prefix != NO_PREFIX)).max(initial=0))
        self.width = max(counts.get("width", counts["seqlen"]), longest)

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        window = self.plan.window(self.ids, index)
        place = np.arange(self.width)
        ids = np.pad(window, (0, self.width - len(window)), constant_values=self.pad_id)
        real = place < len(window)
        scored = real & (place >= len(window) - self.plan.length[index] + self.plan.score_from[index])
        if self.scored is not None:
            first = self.plan.start[index] + self.plan.length[index] - len(window)
            scored &= range_at(first + place, self.scored) >= 0
        item = {"input_ids": ids, "attention_mask": real.astype(np.int64), "labels": np.where(scored, ids, -100)}
        return {name: torch.from_numpy(column) for name, column in item.items()}

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the folder's path, so that a data loader's worker maps the files itself."""
        return type(self), (self.folder,)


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
