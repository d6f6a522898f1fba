"""The `llama_cpp` engine for a GGUF file: llama.cpp's own kernels, through llama-cpp-python's low-level calls."""

import io
import logging
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.gguf_file import Gguf
from stages.messages import UserError
from stages.scoring import batches
from stages.scoring.engine import LOADING, Engine, Job, Reducer, RunFacts, Session, check_vocabulary
from stages.scoring.head import Head
from stages.scoring.loaded import load_once
from stages.windows.plan import Plan

STEP = 512  # tokens decoded at once, as in llama-perplexity. Only their logits exist at a time
KV_CACHE, FLASH_ATTENTION = "f16", True  # what llama-perplexity chooses. Both move a figure, so results record them
_ALL_LAYERS = 9999


@dataclass(frozen=True)
class LlamaCpp(Engine):
    file: Gguf
    device: str | None = None
    content: Any = None  # the key of its weights

    @property
    def on_gpu(self) -> bool:
        if self.device == "cpu":
            return False
        with _llama_cpp() as (llama, _):
            can_offload = bool(llama.llama_supports_gpu_offload())
        if self.device not in (None, "auto") and not (can_offload and re.fullmatch(r"mps|cuda(:\d+)?", self.device)):
            raise UserError(
                f"This build of llama-cpp-python cannot use device={self.device}. Leave it unset, or install a build "
                "for your GPU."
            )
        return can_offload

    def config(self) -> Any:
        return self.file.config()

    def start(self, job: Job) -> Session:
        return LlamaSession(self, job)


class _Weights:
    """A file that llama.cpp has loaded. It is freed with this object."""

    def __init__(self, engine: LlamaCpp) -> None:
        path, on_gpu = engine.file.paths[0], engine.on_gpu
        with _llama_cpp() as (llama, log):
            self.model = llama.llama_model_load_from_file(
                os.fsencode(path), _model_options(llama, engine.device, on_gpu)
            )
            if not self.model:
                raise UserError(
                    f"llama.cpp cannot load {path}, of the architecture {engine.file.architecture!r}: {_cause(log)}\n"
                    "A newer llama-cpp-python may know it."
                )
        weakref.finalize(self, llama.llama_model_free, self.model)


class LlamaSession(Session):
    """Its states are the logits. Windows run one at a time, each from an empty KV cache."""

    def __init__(self, engine: LlamaCpp, job: Job) -> None:
        self._ids, on_gpu = job.ids.values, engine.on_gpu
        weights = load_once(engine, lambda: _Weights(engine))
        path, model, resources = engine.file.paths[0], weights.model, ExitStack()
        resources.callback(lambda: weights)  # this keeps them until the context is freed
        weakref.finalize(self, resources.close)
        with _llama_cpp() as (llama, log):
            self.head = Head(llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)))
            check_vocabulary(self.head.width, job.vocab_size, batches.largest_id(self._ids, job.plan))
            self._context = llama.llama_init_from_model(model, _context_options(llama, job.seqlen, on_gpu))
            if not self._context:
                raise UserError(f"llama.cpp cannot run {path} on {job.seqlen} tokens: {_cause(log)}\nLower seqlen.")
            resources.callback(llama.llama_free, self._context)
            self._batch = llama.llama_batch_init(STEP, 0, 1)
            resources.callback(llama.llama_batch_free, self._batch)
        self._llama = llama
        for place in range(STEP):
            self._batch.n_seq_id[place], self._batch.seq_id[place][0] = 1, 0
        self._device = "cpu"  # on which the logits become losses
        if on_gpu and torch.cuda.is_available():
            self._device = "cuda" if engine.device in (None, "auto") else str(engine.device)
        self.facts = RunFacts(None, "gpu" if on_gpu else "cpu", logits=job.logits, engine_build=_build(llama, on_gpu))
        self.facts.kv_cache, self.facts.flash_attention = KV_CACHE, FLASH_ATTENTION

    def run(self, windows: Plan, reduce: Reducer) -> dict[str, Tensor]:
        pieces, done = [], 0
        for index, scored in enumerate(windows.scored):
            for logits, targets in self._logits(windows.window(self._ids, index), scored):
                for piece in reduce(logits, targets, slice(done, done + len(targets))):
                    pieces.append({name: values.to("cpu", copy=True) for name, values in piece.items()})
                done += len(targets)
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def _logits(self, window: np.ndarray, scored: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits of the scored positions, and their targets. They are llama.cpp's memory, until the next step."""
        llama, batch, length = self._llama, self._batch, len(window) - 1
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        for start in range(0, length, STEP):
            positions = np.arange(start, min(start + STEP, length))
            wanted = positions >= length - scored
            batch.n_tokens = len(positions)
            for pointer, values in ((batch.token, window[positions]), (batch.pos, positions), (batch.logits, wanted)):
                np.ctypeslib.as_array(pointer, positions.shape)[:] = values
            if status := llama.llama_decode(self._context, batch):
                raise UserError(f"llama.cpp failed on a window of {len(window)} tokens, with status {status}.")
            if wanted.any():
                shape = (int(wanted.sum()), self.head.width)
                logits = torch.from_numpy(np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape))
                yield logits.to(self._device), torch.from_numpy(window[positions[wanted] + 1]).to(self._device)


def _build(llama: Any, on_gpu: bool) -> str:
    """The version and what multiplies the matrices. A BLAS library does not round activations, as the others do."""
    has_blas = any(Path(llama.__file__).parent.glob("lib/*ggml-blas*"))
    return f"{llama.__version__}+{'gpu' if on_gpu else 'blas' if has_blas else 'cpu'}"


def _model_options(llama: Any, device: str | None, on_gpu: bool) -> Any:
    options = llama.llama_model_default_params()
    options.n_gpu_layers = _ALL_LAYERS if on_gpu else 0
    if device and ":" in device:
        options.split_mode, options.main_gpu = llama.LLAMA_SPLIT_MODE_NONE, int(device.partition(":")[2])
    return options


def _context_options(llama: Any, seqlen: int, on_gpu: bool) -> Any:
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_batch, options.n_ubatch = seqlen, STEP, STEP
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    options.type_k = options.type_v = getattr(llama, f"GGML_TYPE_{KV_CACHE.upper()}")
    options.flash_attn_type = int(FLASH_ATTENTION)
    options.offload_kqv = options.op_offload = on_gpu
    return options


@contextmanager
def _llama_cpp() -> Iterator[tuple[Any, io.StringIO]]:
    """The library, and its log while the block runs. Afterwards it is quiet, as after `Llama(verbose=False)`."""
    logger = logging.getLogger("llama-cpp-python")
    with LOADING, redirect_stderr(io.StringIO()) as log:
        try:
            import llama_cpp
        except (ImportError, OSError, RuntimeError) as error:
            raise UserError(
                f"engine=llama_cpp needs llama-cpp-python ({error}). Install lmstages with its `gguf` extra, or set "
                "engine=transformers, which needs no compiler."
            ) from None
        logger.setLevel(logging.DEBUG)
        try:
            llama_cpp.llama_backend_init()
            yield llama_cpp, log
        finally:
            logger.setLevel(logging.ERROR)


def _cause(log: io.StringIO) -> str:
    lines = log.getvalue().splitlines()
    return next((line for line in lines if re.search("error|failed", line)), "it gave no reason")
