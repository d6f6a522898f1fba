"""The `llama_cpp` engine for a GGUF file: llama.cpp's own kernels, through llama-cpp-python's low-level calls."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from stages.messages import UserError
from stages.models.context import cache_length
from stages.models.llama_library import build_name, cause_in, llama_cpp, uses_gpu
from stages.scoring import batches
from stages.scoring.head import Head
from stages.scoring.logits_session import LogitsSession, Reducer
from stages.scoring.run_options import cache_types
from stages.scoring.session import Job, RunFacts, check_vocabulary
from stages.util.gguf_file import Gguf
from stages.windows.plan import Plan

STEP = 512  # tokens decoded at once, as in llama-perplexity. Only their logits exist at a time
_ALL_LAYERS = 9999


class LlamaWeights:
    """A GGUF file that llama.cpp has loaded. Deleting this object frees the weights."""

    def __init__(self, file: Gguf, device: str | None) -> None:
        self.file, path = file, file.paths[0]
        with llama_cpp() as (llama, log):
            self.llama, self.on_gpu = llama, uses_gpu(llama, device)
            options = llama.llama_model_default_params()
            options.n_gpu_layers = _ALL_LAYERS if self.on_gpu else 0
            if device and ":" in device:
                options.split_mode, options.main_gpu = llama.LLAMA_SPLIT_MODE_NONE, int(device.partition(":")[2])
            self.model = llama.llama_model_load_from_file(os.fsencode(path), options)
            if not self.model:
                raise UserError(
                    f"llama.cpp cannot load {path}, of the architecture {file.architecture!r}: {cause_in(log)}\n"
                    "A newer llama-cpp-python may know it."
                )
        weakref.finalize(self, llama.llama_model_free, self.model)


class _Context:
    """A KV cache for windows of up to `tokens` inputs. It is freed with this object."""

    def __init__(self, weights: LlamaWeights, tokens: int, job: Job) -> None:
        self.tokens = tokens
        with llama_cpp() as (llama, log):
            options = llama.llama_context_default_params()
            options.n_ctx, options.n_batch, options.n_ubatch = tokens, STEP, STEP
            options.n_threads = options.n_threads_batch = torch.get_num_threads()
            types = cache_types(str(job.options.kv_cache))
            options.type_k, options.type_v = (GGMLQuantizationType[name.upper()] for name in types)
            options.flash_attn_type = int(bool(job.options.flash_attention))
            options.offload_kqv = options.op_offload = weights.on_gpu
            self.pointer = llama.llama_init_from_model(weights.model, options)
            if not self.pointer:
                path = weights.file.paths[0]
                advice = "Lower seqlen." if job.options.kv_cache == "f16" else "Try another kv_cache, or lower seqlen."
                raise UserError(f"llama.cpp cannot run {path} on {tokens} tokens: {cause_in(log)}\n{advice}")
        self.batch = llama.llama_batch_init(STEP, 0, 1)
        weakref.finalize(self, _free, weights, self.pointer, self.batch)  # this keeps the weights until then
        for place in range(STEP):
            self.batch.n_seq_id[place], self.batch.seq_id[place][0] = 1, 0


def _free(weights: LlamaWeights, context: Any, batch: Any) -> None:
    weights.llama.llama_batch_free(batch)
    weights.llama.llama_free(context)


class LlamaSession(LogitsSession):
    """Runs a GGUF file in llama.cpp, a window at a time from an empty KV cache. The states are the logits."""

    def __init__(self, weights: LlamaWeights, job: Job) -> None:
        self.job, self._weights, llama = job, weights, weights.llama
        if not str(job.options.engine_build).startswith(f"{(build := build_name(llama, job.device))}."):
            raise UserError(
                f"This machine has llama-cpp-python {build}, and the one that made the request has "
                f"{job.options.engine_build}. Install the same build on every machine of the cluster."
            )
        self.head = Head(llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights.model)))
        check_vocabulary(self.head.width, job.vocab_size, batches.largest_id(job.ids.values, job.plan))
        self._context: _Context | None = None
        self._device = "cpu"  # on which the logits become losses
        if weights.on_gpu and torch.cuda.is_available():
            self._device = "cuda" if job.device in (None, "auto") else str(job.device)
        self.facts = RunFacts(**asdict(job.options), device="gpu" if weights.on_gpu else "cpu")
        self.facts.size_bytes, self.facts.parameters = weights.file.weight_bytes, weights.file.parameters
        self._context_for(int(batches.input_lengths(job.plan).max()))

    def run(self, windows: Plan, reduce: Reducer) -> dict[str, Tensor]:
        pieces, done = [], 0
        for index, scored in enumerate(windows.scored):
            for logits, targets in self._logits(windows.window(self.job.ids.values, index), scored):
                for piece in reduce(logits, targets, slice(done, done + len(targets))):
                    pieces.append({name: values.to("cpu", copy=True) for name, values in piece.items()})
                done += len(targets)
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def _context_for(self, length: int) -> _Context:
        tokens = cache_length(self._weights.file.config(), batches.input_lengths(self.job.plan), length)
        if self._context is None or self._context.tokens != tokens:
            self._context = None  # free the old KV cache first
            self._context = _Context(self._weights, tokens, self.job)
        return self._context

    def _logits(self, window: np.ndarray, scored: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the logits and targets of the scored positions. The next step overwrites the logits."""
        llama, length = self._weights.llama, len(window) - 1
        context = self._context_for(length)
        batch = context.batch
        llama.llama_memory_clear(llama.llama_get_memory(context.pointer), True)
        for start in range(0, length, STEP):
            positions = np.arange(start, min(start + STEP, length))
            wanted = positions >= length - scored
            batch.n_tokens = len(positions)
            for pointer, values in ((batch.token, window[positions]), (batch.pos, positions), (batch.logits, wanted)):
                np.ctypeslib.as_array(pointer, positions.shape)[:] = values
            if status := llama.llama_decode(context.pointer, batch):
                raise UserError(f"llama.cpp failed on a window of {len(window)} tokens, with status {status}.")
            if wanted.any():
                shape = (int(wanted.sum()), self.head.width)
                logits = torch.from_numpy(np.ctypeslib.as_array(llama.llama_get_logits(context.pointer), shape))
                yield logits.to(self._device), torch.from_numpy(window[positions[wanted] + 1]).to(self._device)
