"""Runs the parts of long work, here or on Ray, and checkpoints each. Also runs disk work on a second thread."""

import hashlib
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from stages.messages import say
from stages.util.files import atomic_file
from stages.util.libraries import available_cores
from stages.util.ray_cluster import on_ray

Task = TypeVar("Task")
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Executor:
    """Says where work runs and where its checkpoints go. Neither changes the work's result."""

    kind: str = "local"  # or "ray"
    workers: int | None = None  # threads of a local run, or parts in flight on Ray; None for all that there are
    checkpoints: Path | None = None  # a folder for finished parts; it must belong to this work and these inputs alone

    @property
    def is_local(self) -> bool:
        return self.kind == "local"

    def each(self, work: Callable[[Task], Any], tasks: Sequence[Task], max_threads: int = 1) -> Iterator[Any]:
        """`work(task)` for each task, in order, with no checkpoint. A local run may do `max_threads` at once."""
        threads = min(max_threads, self.workers or available_cores())
        if threads == 1 or not self.is_local:
            yield from self._compute(work, tasks, gpu=False) if tasks else ()
            return
        with ThreadPoolExecutor(threads) as pool:
            yield from pool.map(work, tasks)

    def map(
        self, work: Callable[[Task], Arrays], tasks: Sequence[Task], *, gpu: bool = False, keep_single: bool = False
    ) -> Iterator[Arrays]:
        """`work(task)` for each task, in order. A task's `repr` names its checkpoint, so it must be stable.

        A single task is checkpointed only with `keep_single`. The caller must not write into the arrays, which may
        still be being saved.
        """
        if self.checkpoints is None or (len(tasks) == 1 and not keep_single):
            yield from self._compute(work, tasks, gpu)
            return
        paths = [self.checkpoints / _checkpoint_name(task) for task in tasks]
        finished = [_is_intact(path) for path in paths]
        if any(finished) and len(tasks) > 1:
            say(f"Resuming: {sum(finished)} of {len(tasks)} parts are finished already.")
        computed = self._compute(work, [task for task, done in zip(tasks, finished, strict=True) if not done], gpu)
        with in_background() as start:
            for path, done in zip(paths, finished, strict=True):
                if done:
                    with np.load(path) as saved:
                        arrays = dict(saved)
                else:
                    arrays = next(computed)
                    start(_save, path, dict(arrays))
                yield arrays

    def _compute(self, work: Callable[[Task], Arrays], tasks: Sequence[Task], gpu: bool) -> Iterator[Arrays]:
        if self.kind == "ray":
            return on_ray(work, list(tasks), self.workers, gpu)
        return map(work, tasks)


def _save(path: Path, arrays: Arrays) -> None:
    with atomic_file(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _checkpoint_name(task: object) -> str:
    return f"{hashlib.sha256(repr(task).encode()).hexdigest()[:32]}.npz"


def _is_intact(path: Path) -> bool:
    """Whether the checkpoint exists and passes its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


@contextmanager
def in_background(max_pending: int = 1) -> Iterator[Callable[..., None]]:
    """Gives `start(function, *arguments)`, which runs its calls in order on one other thread.

    `start` waits while `max_pending` calls are unfinished, which bounds the data in memory. The end of the block waits
    for all calls. A call's error is raised by the wait for that call.
    """
    pending: deque[Future[Any]] = deque()

    def start(function: Callable[..., Any], *arguments: Any) -> None:
        if len(pending) == max_pending:
            pending.popleft().result()
        pending.append(pool.submit(function, *arguments))

    with ThreadPoolExecutor(1) as pool:
        yield start
        for call in pending:
            call.result()
