"""Divides a plan into parts for an `Executor`, and loads the model once in each process that runs them."""

import json
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stages.executor import Arrays, Executor
from stages.messages import UserError, progress
from stages.scoring import batches
from stages.scoring.context import text_setting
from stages.scoring.engine import Engine, Job, Session
from stages.scoring.in_memory import InMemory
from stages.windows.plan import Plan

# Tokens times weights in a part: about twenty seconds' work for two cores, or for a small GPU.
CPU_PART, GPU_PART = 12 * 10**11, 4 * 10**14
MOST_PART_TOKENS = 2**17

_on_worker: dict[str, Session] = {}  # the session of the workload that this Ray worker ran last


@dataclass(frozen=True)
class Part:
    """A range of the windows, longest first."""

    first: int
    stop: int
    gpu: bool  # a GPU's dtype may differ, so its parts do not resume a CPU's


class Workload:
    def __init__(self, model: Any, job: Job) -> None:
        """`model` is an engine, a torch module or a function from ids to logits."""
        engine = model if isinstance(model, Engine) else InMemory(model)
        self.engine, self.job, self.plan = engine, job, job.plan
        self.order = batches.longest_first(job.plan)
        if not len(self.order):
            raise UserError("There is no token to score. Use a longer text, or a larger `limit`.")
        engine.context().check(job.seqlen)
        self.gpu = engine.on_gpu
        work = GPU_PART if self.gpu else CPU_PART
        self.part_tokens = min(MOST_PART_TOKENS, work // _weights_per_token(engine.config()))
        self.facts: dict[str, Any] = {}
        self._name = uuid.uuid4().hex
        self._sessions: dict[str, Session] | None = {}

    def __getstate__(self) -> dict[str, Any]:
        """A Ray worker unpickles a new workload for each part, so it keeps its session in `_on_worker`."""
        return vars(self) | {"_sessions": None}

    @property
    def session(self) -> Session:
        sessions = _on_worker if self._sessions is None else self._sessions
        if self._name not in sessions:
            sessions.clear()
            sessions[self._name] = self.engine.start(self.job)
        return sessions[self._name]

    def once(self, work: Callable[[Session], Arrays], executor: Executor) -> Arrays:
        """Run `work` once, in a process that also runs the parts."""
        (arrays,) = self._map(lambda _: work(self.session), [None], executor)
        return arrays

    def run(
        self, work: Callable[[Session, np.ndarray], Arrays], executor: Executor, description: str
    ) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Each part's windows, and `work(session, windows)`. Sets `facts`."""
        lengths = batches.input_lengths(self.plan)[self.order]
        parts = [Part(span.start, span.stop, self.gpu) for span in batches.spans(lengths, self.part_tokens)]
        with progress(description, int(lengths.sum()), "tokens") as bar:
            for part, arrays in zip(parts, self._map(partial(self._part, work), parts, executor), strict=True):
                facts = json.loads(arrays.pop("facts").item())
                if not self.facts:
                    self.facts = facts
                if facts["dtype"] != self.facts["dtype"]:
                    raise UserError(
                        f"Some parts ran in {self.facts['dtype']} and others in {facts['dtype']}. "
                        "Set `dtype`, so that every machine uses the same."
                    )
                yield self.order[part.first : part.stop], arrays
                bar.update(int(lengths[part.first : part.stop].sum()))

    def _part(self, work: Callable[[Session, np.ndarray], Arrays], part: Part) -> Arrays:
        arrays = work(self.session, self.order[part.first : part.stop])
        return arrays | {"facts": np.array(json.dumps(asdict(self.session.facts)))}

    def _map(self, work: Callable[[Any], Arrays], tasks: list[Any], executor: Executor) -> Iterator[Arrays]:
        if self.engine.stays_here:
            return replace(executor, kind="local").map(work, tasks)
        return executor.map(work, tasks, gpu=self.engine.device != "cpu")


def _weights_per_token(config: Any) -> int:
    """Roughly how many weights each token meets, known before any is loaded."""
    sizes = [text_setting(config, name) for name in ("hidden_size", "num_hidden_layers", "vocab_size")]
    hidden, layers, vocabulary = sizes if all(isinstance(size, int) for size in sizes) else (768, 12, 50000)
    return hidden * (12 * hidden * layers + vocabulary)  # type: ignore[operator]


def check_finite(finite: np.ndarray, plan: Plan, windows: np.ndarray, what: str, dtype: str | None) -> None:
    """`finite` has an entry for each scored token of `windows`."""
    if not finite.all():
        window = np.repeat(windows, plan.scored[windows])[~finite].min()
        advice = f"It ran in {dtype}: set dtype=float32." if dtype in ("float16", "bfloat16") else "Check the weights."
        raise UserError(f"{what} is not finite in window {window} (counting from 0). {advice}")
