"""Keeps a loaded model from one run of a sweep to the next."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from stages.models.model import Model
from stages.scoring.session import Job
from stages.worker import free_memory

Weights = TypeVar("Weights")

# Loading changes state that all threads share, such as torch's default dtype, so one model loads at a time.
LOADING = threading.RLock()

_kept: ContextVar[list[tuple[Any, Any]] | None] = ContextVar("kept", default=None)


@contextmanager
def keeping_last_model() -> Iterator[None]:
    token = _kept.set([])
    try:
        yield
    finally:
        _kept.reset(token)


def load_once(model: Model, job: Job, load: Callable[[], Weights]) -> Weights:
    """`load()`, or its last result if that is kept and would be the same. Two models are never in memory together."""
    kept = _kept.get()
    if kept is None:
        return load()
    changed_at = [path.stat().st_ctime_ns for path in model.local_files()]  # a folder may be saved anew meanwhile
    key = (model, changed_at, job.options, job.device)
    if kept and kept[0][0] != key:
        kept.clear()
        free_memory()
    if not kept:
        kept.append((key, load()))
    return kept[0][1]
