"""One loaded model that turns windows into states, in batches that fit its memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stages.messages import UserError, say
from stages.scoring import batches
from stages.scoring.checkpoint import check_vocabulary, is_out_of_memory
from stages.scoring.context import rope_setting
from stages.scoring.devices import devices_of, download, keep_freed_memory, upload, wait
from stages.scoring.head import CPU_BLOCK, Head
from stages.scoring.network import dtype_of, evaluating, input_size, split
from stages.scoring.tail import find_tail, only_at
from stages.windows.plan import Plan

CPU_TOKENS = 1024  # more only pushes a layer's tensors out of the cache
GPU_TOKENS = 32768
OFFLOADED_TOKENS = 8192  # on a CPU; each batch reads all the weights again
SPARSE = 0.75  # the share of positions scored below which it pays to leave the others out
MOST_LOGITS = 2**28  # in a batch of a model that has to run whole

# Takes states, their targets, and which of the windows' scored tokens they are.
Reducer = Callable[[Tensor, Tensor, slice], Iterable[dict[str, Tensor]]]


class Session:
    def __init__(self, model: nn.Module, ids: np.ndarray, plan: Plan, vocab_size: int, batch_size: int | None) -> None:
        keep_freed_memory()
        self.ids, self.batch_size = ids, batch_size
        self.devices = devices_of(model)
        self.reference_head: Head | None = None  # kept on the device from one part to the next
        largest = batches.largest_id(ids, plan)
        if inputs := input_size(model):
            check_vocabulary(inputs, vocab_size, largest)
        with evaluating(model):
            probe = torch.from_numpy(batches.first_tokens(ids, plan)).to(self.devices[0])
            self.network = split(model, probe, min(vocab_size, largest + 1))
        head = self.network.head
        check_vocabulary(head.width, vocab_size, largest)

        device = next((device.type for device in self.devices if device.type != "cpu"), "cpu")
        self.facts: dict[str, Any] = {"dtype": dtype_of(model), "device": device, "fused": head.weight is not None}
        offloaded = any(weight.is_meta for weight in model.parameters())
        if device != "cpu":
            self.batch_tokens = GPU_TOKENS
        elif offloaded:
            self.batch_tokens = OFFLOADED_TOKENS
        else:
            self.batch_tokens = CPU_TOKENS
        if self.network.output_layer is None:
            self.batch_tokens = min(self.batch_tokens, MOST_LOGITS // head.width)
        self.tail = []
        # Skipping unscored positions is checked by a trial, whose errors half precision would hide.
        sparse = plan.scored.sum() < SPARSE * batches.input_lengths(plan).sum()
        if sparse and self.network.output_layer is not None and (device, self.facts["dtype"]) == ("cpu", "float32"):
            with evaluating(model):
                self.tail = find_tail(self.network, probe)
        # LongRoPE changes every position's encoding once a batch is longer than this.
        self.boundary = rope_setting(getattr(model, "config", None), "original_max_position_embeddings") or 0

    def run(self, windows: Plan, reduce: Reducer) -> dict[str, Tensor]:
        """Run `windows`, which must be longest first, and return the outputs of `reduce` for them on the CPU."""
        lengths = batches.input_lengths(windows)
        while True:
            spans = list(batches.spans(lengths, self.batch_tokens, self.batch_size, self.boundary))
            try:
                return self._attempt([windows[span] for span in spans], reduce)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._back_off(lengths, spans)  # outside the handler, whose traceback holds the batch's tensors

    def _attempt(self, plans: list[Plan], reduce: Reducer) -> dict[str, Tensor]:
        """Queue every batch, and only then wait for the device."""
        pieces, done = [], 0
        with evaluating(self.network.model):
            for states, targets in self._states(plans):
                for piece in reduce(states, targets, slice(done, done + len(targets))):
                    pieces.append({name: download(values) for name, values in piece.items()})
                done += len(targets)
        wait(self.devices)
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def _states(self, plans: list[Plan]) -> Iterator[tuple[Tensor, Tensor]]:
        """The states at scored positions. Small batches are pooled, since each use of the head reads all of it."""
        states, targets = [], []
        for plan in plans:
            batch = batches.gather(self.ids, plan)
            positions = torch.from_numpy(batch.positions)
            with only_at(self.tail, positions):
                every = self.network.states(upload(torch.from_numpy(batch.inputs), self.devices[0])).flatten(0, 1)
            states.append(every[upload(positions, every.device)].to(self.network.head_device))
            targets.append(batch.targets)
            del every
            if plan is plans[-1] or self.network.output_layer is None or sum(map(len, targets)) >= CPU_BLOCK[0] // 2:
                pooled = torch.cat(states) if len(states) > 1 else states[0]
                yield pooled, upload(torch.from_numpy(np.concatenate(targets)), self.network.head_device)
                states, targets = [], []

    def _back_off(self, lengths: np.ndarray, spans: list[slice]) -> None:
        sizes = [len(lengths[span]) * int(lengths[span.start]) for span in spans if len(lengths[span]) > 1]
        if not sizes:
            raise UserError(
                f"Out of memory with a single window of {lengths[0] + 1} tokens. "
                "Lower seqlen, or set dtype=bfloat16 or device=auto."
            )
        self.batch_tokens, self.batch_size = max(sizes) // 2, None
        torch.cuda.empty_cache()
        say(f"Out of memory: going on with batches of {self.batch_tokens} tokens.")
