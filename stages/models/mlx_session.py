"""Runs an MLX module a window at a time. The states are the logits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

from stages.scoring import batches
from stages.scoring.head import Head
from stages.scoring.logits_session import LogitsSession, Reducer
from stages.scoring.session import Job, RunFacts, check_vocabulary
from stages.windows.plan import Plan

_SCALES = ("scales", "biases", "global_scale")  # of a packed matrix


class MlxSession(LogitsSession):
    def __init__(self, model: Any, job: Job) -> None:
        self.job, self._model, on_gpu = job, model, "+gpu" in str(job.options.engine_build)
        self._device = mx.gpu if on_gpu else mx.cpu
        self.facts = RunFacts(**asdict(job.options), device="gpu" if on_gpu else "cpu")
        weights = {id(array): (module, name, array) for module in model.modules() for name, array in _arrays(module)}
        self.facts.size_bytes = sum(array.nbytes for *_, array in weights.values())
        self.facts.parameters = sum(_parameters_in(*weight) for weight in weights.values())
        floats = [array for *_, array in weights.values() if mx.issubdtype(array.dtype, mx.floating)]
        self.facts.dtype = str(max(floats, key=lambda array: array.size).dtype).rpartition(".")[2]
        # MLX does not check an index, so the probe takes only an id that any vocabulary has.
        probe = self._logits(np.zeros(1, np.int64), 1)
        self.head = Head(probe.shape[-1])
        check_vocabulary(self.head.width, job.vocab_size, batches.largest_id(job.ids.values, job.plan))
        if self.facts.logits == "float32" and probe.dtype != mx.float32:
            self.facts.logits = "model"
            self.facts.notes.append("Its logits are as it rounds them, which adds to any KL divergence.")

    def run(self, windows: Plan, reduce: Reducer) -> dict[str, Tensor]:
        pieces: list[dict[str, Tensor]] = []
        done = 0
        for index, scored in enumerate(windows.scored.tolist()):
            window = windows.window(self.job.ids.values, index).astype(np.int64)
            logits = torch.from_numpy(np.array(self._logits(window[:-1], scored).astype(mx.float32)))
            pieces += reduce(logits, torch.from_numpy(window[-scored:]), slice(done, done + scored))
            done += scored
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def _logits(self, ids: np.ndarray, scored: int) -> mx.array:
        def prepare(states: mx.array) -> mx.array:
            states = states[:, -scored:]
            return states.astype(mx.float32) if self.job.options.logits == "float32" else states

        with mx.stream(self._device), _evaluating(self._model, prepare):
            return self._model(mx.array(ids[None]))[0, -scored:]


@contextmanager
def _evaluating(model: Any, prepare: Callable[[mx.array], mx.array]) -> Iterator[None]:
    """Evaluation mode, in which `prepare` is applied to the head's input. Both are undone afterwards."""

    def prepared(head: Callable[[mx.array], mx.array]) -> Callable[[mx.array], mx.array]:
        return lambda states: head(prepare(states))

    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "_training", module.training)
            module._training = False
            for name in ("lm_head", "as_linear"):  # the second is a tied embedding's
                if callable(head := getattr(module, name, None)) and name not in vars(module):
                    vars(module)[name] = prepared(head)
                    undo.callback(vars(module).pop, name)
        yield


def _arrays(module: Any) -> list[tuple[str, mx.array]]:
    return [(name, value) for name, value in module.items() if isinstance(value, mx.array) and name[0] != "_"]


def _parameters_in(module: Any, name: str, array: mx.array) -> int:
    if not hasattr(module, "bits"):
        return array.size
    return 0 if name in _SCALES else array.size * 32 // module.bits if array.dtype == mx.uint32 else array.size
