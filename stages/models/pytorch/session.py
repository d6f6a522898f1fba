"""A torch model that turns windows into states, in batches that fit its memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stages.messages import UserError, say
from stages.models.budget import Budget
from stages.models.context import context_of, has_dynamic_rope, original_context, text_setting
from stages.models.pytorch import prefixes, sampling, steps
from stages.models.pytorch.forward import dtype_of, evaluating, input_size, keeping_rope, running_dtype
from stages.models.pytorch.fused import fused_layers
from stages.models.pytorch.network import split
from stages.models.pytorch.size import count_parameters, sparsity
from stages.scoring import batches
from stages.scoring.cpu_products import fast_products
from stages.scoring.devices import advise_on_device, devices_of, download, keep_freed_memory, upload, wait
from stages.scoring.head import CPU_BLOCK
from stages.scoring.logits_session import LogitsSession, Reducer
from stages.scoring.session import Job, RunFacts, check_vocabulary, is_out_of_memory
from stages.util.libraries import library_version
from stages.windows.plan import Plan

CPU_TOKENS = 1024  # more only pushes a layer's tensors out of the cache
GPU_TOKENS = 32768
OFFLOADED_TOKENS = 8192  # on a CPU; each batch reads all the weights again
CPU_SAMPLED_TOKENS, GPU_SAMPLED_TOKENS = 2**15, 2**16  # of prompts and their replies, which one KV cache holds
MAX_LOGITS = 2**28  # in a batch of a model that has to run whole


class TorchSession(LogitsSession):
    shares_prefixes = True  # that needs a trial, which would read a large model's weights once more
    takes_steps = True  # through a long window; each step reads all the weights
    layers: Any = None  # if the weights are read layer by layer, the `Layers` that reads them

    def __init__(self, model: nn.Module, job: Job, size_bytes: int | None) -> None:
        keep_freed_memory()
        self.job = job
        self.ids, self.devices, plan = job.ids.values, devices_of(model), job.plan
        largest = batches.largest_id(self.ids, plan)
        if inputs := input_size(model):
            check_vocabulary(inputs, job.vocab_size, largest)
        self._probe = probe = torch.from_numpy(batches.first_tokens(self.ids, plan)).to(self.devices[0])
        with fast_products():
            self.network = split(model, probe, min(job.vocab_size, largest + 1), exact=job.options.logits == "float32")
        # A module with no weights of its own shows its device only in its output.
        self.devices = list(dict.fromkeys([*self.devices, self.network.head_device]))
        self.head = self.network.head
        check_vocabulary(self.head.width, job.vocab_size, largest)
        self.facts = self._describe(size_bytes)
        self.batch_size = 1 if self.network.spans_batch else job.batch_size
        self._budget = Budget.of(getattr(model, "config", None), job, self.facts.dtype)
        self.holds_reference_head &= self._budget.holds_head(str(self.network.head_device))
        self._limit_batches(self._usual_batch_tokens())
        if job.title:
            advise_on_device(self.devices, job.device, self.facts.dtype)
        self._row_limit = self._tree_row_limit(probe, largest) if job.has_choices and self.shares_prefixes else None

    def _tree_row_limit(self, probe: Tensor, largest_id: int) -> int | None:
        """The most tokens in a row of windows that share their starts. None if the model cannot share them."""
        model = self.network.model
        if not hasattr(model, "prepare_inputs_for_generation") or self.network.spans_batch:
            return None
        limit = prefixes.max_row(model.config, int(batches.input_lengths(self.job.plan).max()))
        with self._running():
            is_exact = limit and prefixes.gives_own_states(self.network, probe, largest_id + 1, self._dtype, limit)
        return limit if is_exact else None

    @cached_property
    def _dtype(self) -> torch.dtype:
        return getattr(torch, dtype_of(self.network.model) or "float32")

    def in_order(self, windows: np.ndarray) -> np.ndarray:
        return np.sort(windows) if self._row_limit else super().in_order(windows)

    @property
    def part_tokens(self) -> int:  # type: ignore[override]
        """The tokens in a part. Windows that share their starts take less work, so a part holds more of them."""
        if self.job.sampling:
            return CPU_SAMPLED_TOKENS if self.facts.device == "cpu" else GPU_SAMPLED_TOKENS
        return super().part_tokens * (3 if self._row_limit else 1)

    def _describe(self, size_bytes: int | None) -> RunFacts:
        model = self.network.model
        facts = RunFacts(
            **asdict(replace(self.job.options, dtype=running_dtype(model))),
            device=next((device.type for device in self.devices if device.type != "cpu"), "cpu"),
            fused=self.head.weight is not None,
            transformers_version=library_version("transformers") if hasattr(model, "config") else None,
            size_bytes=size_bytes,
            parameters=count_parameters(model),
            sparsity=self._sparsity(),
        )
        working_type = facts.dtype or str(self.network.tried.dtype).removeprefix("torch.")
        if facts.logits == "float32" and not facts.fused and "float16" in working_type:
            facts.logits = "model"
            facts.notes.append(
                f"Its head is no plain linear layer, so its logits are as it rounds them, in {working_type}. "
                "That adds to any KL divergence. Running it in float32 avoids this."
            )
        if self.network.spans_batch:
            facts.notes.append(
                "Its output for a token depends on the rest of the batch, as with dynamically quantized activations, "
                "so it was run on one window at a time."
            )
        return facts

    def _sparsity(self) -> float | None:
        return sparsity(self.network.model, self.network.output_layer)

    def _usual_batch_tokens(self) -> int:
        if self.facts.device != "cpu":
            gpus = [device for device in self.devices if device.type != "cpu"]
            tokens = min(GPU_TOKENS, *(self._budget.batch_tokens(str(gpu), self._reserve_on(gpu)) for gpu in gpus))
        elif any(weight.is_meta for weight in self.network.model.parameters()):
            tokens = OFFLOADED_TOKENS
        else:
            tokens = CPU_TOKENS
        return min(tokens, MAX_LOGITS // self.head.width) if self.network.output_layer is None else tokens

    def _reserve_on(self, gpu: torch.device) -> int:
        """The bytes that scoring will take on this GPU, apart from a batch."""
        return self._budget.reference_head if self.holds_reference_head and gpu == self.network.head_device else 0

    def _limit_batches(self, tokens: int) -> None:
        self.batch_tokens = tokens
        if self.facts.device != "cpu":
            self.head = replace(self.head, max_logits=self._budget.block_logits(tokens))

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Evaluation mode with every shortcut on. The model is as it was afterwards."""
        model, uses_cpu = self.network.model, any(device.type == "cpu" for device in self.devices)
        with evaluating(model), fused_layers(model), fast_products() if uses_cpu else nullcontext():
            yield

    def sample(self, windows: np.ndarray) -> list[list[int]]:
        job, model, replies = self.job, self.network.model, list[list[int]]()
        assert job.sampling
        configs = (getattr(model, "generation_config", None), model.config)
        stated = (text_setting(config, "eos_token_id") for config in configs)
        stop_ids = {*job.sampling.stop_ids, *(int(one) for ids in stated if ids is not None for one in np.ravel(ids))}
        with self._running():
            size = (self.batch_size or len(windows)) if self._can_pad else 1
            while len(some := windows[len(replies) : len(replies) + size]):
                prompts = [job.plan.window(self.ids, window) for window in some]
                lengths = [min(job.sampling.max_tokens, job.seqlen - len(prompt)) for prompt in prompts]
                limits = (lengths, job.sampling.generators(prompts, some), stop_ids, job.vocab_size)
                try:
                    replies += sampling.sample_batch(self.network, prompts, *limits, self.devices[0])
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if not (size := len(some) // 2):
                        raise UserError("Out of memory with a single reply. Lower reply_tokens.") from None
        return replies

    @cached_property
    def _can_pad(self) -> bool:
        return sampling.can_pad(self.network, self._probe)

    def run(self, windows: Plan, reduce: Reducer) -> dict[str, Tensor]:
        while True:
            all_batches = self._batches(windows)
            try:
                return self._attempt(all_batches, reduce)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._back_off(all_batches)  # outside the handler, whose traceback holds the batch's tensors

    def _batches(self, windows: Plan) -> Sequence[batches.Batch]:
        if self._row_limit:
            tokens = 0 if self.batch_tokens <= CPU_TOKENS else self.batch_tokens  # a single row needs no padding
            return list(prefixes.tree_batches(self.ids, windows, self._row_limit, tokens, self.batch_size))
        lengths = batches.input_lengths(windows)
        spans = batches.spans(lengths, self.batch_tokens, self.batch_size, self.rope_groups(lengths))
        return [batches.gather(self.ids, windows[span]) for span in spans]

    def rope_groups(self, lengths: np.ndarray) -> np.ndarray:
        """A label for each length.

        Some RoPE depends on a batch's length, so only windows with one label share a batch.
        """
        config = getattr(self.network.model, "config", None)
        if has_dynamic_rope(config):
            return np.maximum(lengths, context_of(config).tokens or 0)
        return lengths > original_context(config)

    def _attempt(self, all_batches: Sequence[batches.Batch], reduce: Reducer) -> dict[str, Tensor]:
        """Queue every batch, and only then wait for the device."""
        pieces, done = [], 0
        with self._running():
            for states, targets in self._states(all_batches):
                for piece in reduce(states, targets, slice(done, done + len(targets))):
                    pieces.append({name: download(values) for name, values in piece.items()})
                done += len(targets)
        wait(self.devices)
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def _states(self, all_batches: Sequence[batches.Batch]) -> Iterator[tuple[Tensor, Tensor]]:
        """The states at scored positions. Small batches are pooled, since each use of the head reads all of it."""
        states, targets, enough = [], [], min(CPU_BLOCK[0], self.batch_tokens) // 2
        outputs = self._forward(all_batches)
        for batch in all_batches:
            every = next(outputs)
            positions = upload(torch.from_numpy(batch.positions), every.device)
            states.append(every.flatten(0, 1)[positions].to(self.network.head_device))
            targets.append(batch.targets)
            del every
            is_last = batch is all_batches[-1]
            if is_last or self.network.output_layer is None or sum(map(len, targets)) >= enough:
                pooled = torch.cat(states) if len(states) > 1 else states[0]
                yield pooled, upload(torch.from_numpy(np.concatenate(targets)), self.network.head_device)
                states, targets = [], []
        next(outputs, None)  # lets a generator finish

    def pass_tokens(self, kept_states: int = 0) -> int:
        """The tokens that should go through the layers together, if each keeps so many more hidden states."""
        return 0

    def run_together(self, calls: Sequence[Callable[[], Tensor]]) -> Iterator[Tensor]:
        """The output of each call of the model. The calls are in one of the `rope_groups`."""
        with keeping_rope(self.network.model):
            yield from (call() for call in calls)

    def _forward(self, all_batches: Sequence[batches.Batch]) -> Iterator[Tensor]:
        """Each batch's states at every position."""
        return map(self._forward_one, all_batches)

    def _forward_one(self, batch: batches.Batch) -> Tensor:
        with keeping_rope(self.network.model):
            inputs = upload(torch.from_numpy(batch.inputs), self.devices[0])
            arguments = batch.arguments(self.devices[0], self._dtype)
            if not arguments and self._gains_by_steps(inputs.shape[1]) and self._can_step:
                return steps.states_in_steps(self.network, inputs, steps.STEP)
            return self.network.states(inputs, **arguments)

    def _gains_by_steps(self, length: int) -> bool:
        if not self.takes_steps or length <= steps.MAX_WHOLE:
            return False
        has_small_cache = self._budget.cache_bytes <= self._budget.token_bytes and length > self.batch_tokens
        return has_small_cache or steps.has_quadratic_attention(getattr(self.network.model, "config", None))

    @cached_property
    def _can_step(self) -> bool:
        return steps.can_step(self.network, self._probe)

    def _back_off(self, all_batches: Sequence[batches.Batch]) -> None:
        sizes = [batch.inputs.size for batch in all_batches if len(batch.inputs) > 1]
        if not sizes:
            raise UserError(
                f"Out of memory with a single window of {max(batch.inputs.size for batch in all_batches) + 1} tokens. "
                "Lower seqlen, or set dtype=bfloat16 or device=auto."
            )
        self.batch_size = None
        self._limit_batches(max(sizes) // 2)
        torch.cuda.empty_cache()
        say(f"Out of memory: going on with batches of {self.batch_tokens} tokens.")
