"""Runs any model on any plan, in parts that resume after a kill and that Ray can spread over machines."""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from stages.messages import UserError, progress
from stages.scoring import batches
from stages.scoring.last_model import LastModel, keeping_last_model
from stages.scoring.reference import StatesWriter, write_head
from stages.scoring.session import Job, Session, is_out_of_memory
from stages.util.executor import Arrays, Executor, in_background
from stages.util.ragged import Ragged
from stages.util.ray_cluster import keeping_gpus

LOGITS_PER_PART = 2**26  # of a reference whose logits are stored

_on_ray_worker: dict[str, Session] = {}  # the session of the workload that this Ray worker ran last
_kept_on_ray_worker = LastModel()


class Scorable(Protocol):
    @property
    def runs_on_ray(self) -> bool:
        """Whether a Ray worker may be sent the model, and load the weights itself."""

    def start(self, job: Job) -> Session: ...


@dataclass(frozen=True)
class Scores:
    arrays: Arrays  # an entry for each scored token, in the plan's order
    facts: dict[str, Any]  # the fields of `RunFacts`


def try_model(model: Scorable, job: Job, executor: Executor) -> None:
    """Start the model and stop it again, which raises whatever would refuse it."""
    with closing(Workload(model, job, executor)) as workload:
        workload.once(lambda session: {})


def score(model: Scorable, job: Job, executor: Executor) -> Scores:
    arrays: Arrays = {}
    with closing(Workload(model, job, executor)) as workload:
        for windows, part in workload.run(lambda session, windows: session.score(windows)):
            if not arrays:
                arrays = {name: np.empty(job.plan.scored.sum(), values.dtype) for name, values in part.items()}
            indices = batches.token_indices(job.plan, windows)
            for name, values in part.items():
                arrays[name][indices] = values
    return Scores(arrays, workload.facts)


def sample_replies(model: Scorable, job: Job, executor: Executor) -> tuple[list[np.ndarray], dict[str, Any]]:
    """A reply to each window of the plan, and the run's facts."""

    def work(session: Session, windows: np.ndarray) -> Arrays:
        replies = Ragged.of(session.sample(windows))
        return {"ids": replies.values, "offsets": replies.offsets}

    replies: dict[int, np.ndarray] = {}
    with closing(Workload(model, job, executor)) as workload:
        for windows, part in workload.run(work):
            replies |= dict(zip(windows.tolist(), np.split(part["ids"], part["offsets"][1:-1]), strict=True))
    return [replies[window] for window in range(len(job.plan))], workload.facts


def write_reference(model: Scorable, job: Job, executor: Executor, out: Path) -> dict[str, Any]:
    """Write the folder that `Job.reference` names, and return the run's facts."""
    with closing(Workload(model, job, executor)) as workload:
        exported = workload.once(lambda session: session.export_head())
        head = json.loads(exported.pop("head").item())
        write_head(out, job.plan, head, exported)
        max_tokens = None if exported else LOGITS_PER_PART // head["width"]
        exported.clear()  # the head may be as large as a layer
        parts = workload.run(lambda session, windows: {"states": session.states(windows)}, max_tokens)
        with (out / "states.npy").open("wb") as file, in_background() as start:
            writer = StatesWriter(file, job.plan)
            for windows, part in parts:
                start(writer.write, windows, part["states"])
    (out / "facts.json").write_text(json.dumps(workload.facts, indent=1) + "\n")
    return workload.facts


class Workload:
    """Loads the model once in each process that runs its parts."""

    def __init__(self, model: Scorable, job: Job, executor: Executor) -> None:
        self._model, self._job, self._order = model, job, batches.longest_first(job.plan)
        if job.has_choices:  # a part then holds whole questions, whose choices share their context
            self._order = np.sort(self._order)
        if not len(self._order):
            raise UserError("There is no token to score. Use a longer text, or a larger `limit`.")
        self._executor = executor if model.runs_on_ray else replace(executor, kind="local")
        self._name = uuid.uuid4().hex
        self._sessions: dict[str, Session] | None = {}
        self._held = ExitStack()
        self._held.enter_context(keeping_gpus())
        self.facts: dict[str, Any] = {}  # set by `run`

    def __getstate__(self) -> dict[str, Any]:
        """A Ray worker unpickles a new workload for each part, so it keeps its session in `_on_ray_worker`."""
        return vars(self) | {"_sessions": None, "_held": None}

    def close(self) -> None:
        with self._held:
            _close_all(self._sessions or {})

    def once(self, work: Callable[[Session], Arrays], keep_as: str | None = None) -> Arrays:
        """Run `work` in a process that also runs the parts. With `keep_as`, a resumed run reuses the result."""
        executor = self._executor if keep_as else replace(self._executor, checkpoints=None)
        gpu = self._job.device != "cpu"
        (arrays,) = executor.map(lambda _: work(self._session), [keep_as], gpu=gpu, keep_single=True)
        return arrays

    def run(
        self, work: Callable[[Session, np.ndarray], Arrays], max_tokens: int | None = None, title: str | None = None
    ) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Each part's windows, and `work(session, windows)`. A second run needs a `title` for its own checkpoints."""
        lengths = batches.input_lengths(self._job.plan)[self._order]
        lengths = lengths + (self._job.sampling.max_tokens if self._job.sampling else 0)
        with progress(title or self._job.title, int(lengths.sum()), "tokens", at_once=True) as bar:
            tokens = int(self.once(lambda session: {"tokens": np.array(session.part_tokens)}, "part size")["tokens"])
            cut = batches.unpadded_spans if self._job.has_choices else batches.spans
            parts = list(cut(lengths, min(tokens, max_tokens or tokens)))
            tasks = [(title, part) for part in parts]
            results = self._executor.map(partial(self._run_part, work), tasks, gpu=self._job.device != "cpu")
            for part, arrays in zip(parts, results, strict=True):
                self._take_facts(json.loads(arrays.pop("facts").item()))
                yield arrays.pop("windows"), arrays
                bar.update(int(lengths[part].sum()))

    @property
    def _session(self) -> Session:
        sessions = _on_ray_worker if self._sessions is None else self._sessions
        if self._name not in sessions:
            _close_all(sessions)
            with keeping_last_model(_kept_on_ray_worker) if self._sessions is None else nullcontext():
                sessions[self._name] = self._start()
        return sessions[self._name]

    def _start(self) -> Session:
        try:
            return self._model.start(self._job)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        raise UserError("Out of memory: the model leaves no room to run it. Free the device, or lower max_memory.")

    def _run_part(self, work: Callable[[Session, np.ndarray], Arrays], task: tuple[str | None, slice]) -> Arrays:
        windows = self._session.in_order(self._order[task[1]])
        return work(self._session, windows) | {
            "windows": windows,
            "facts": np.array(json.dumps(asdict(self._session.facts))),
        }

    def _take_facts(self, facts: dict[str, Any]) -> None:
        self.facts = self.facts or facts
        if facts["dtype"] != self.facts["dtype"]:  # a quantizer may choose its own dtype for each device
            raise UserError(
                f"Some parts ran in {self.facts['dtype']} and others in {facts['dtype']}. "
                "Set `dtype` and `device`, so that every machine runs the model in the same way."
            )


def _close_all(sessions: dict[str, Session]) -> None:
    while sessions:
        sessions.popitem()[1].close()
