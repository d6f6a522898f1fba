"""Keeps the last model loaded, so that a sweep loads each model once. Two models are never in memory together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from stages.util.worker import free_memory, has_checkpoint_code

Weights = TypeVar("Weights")


@dataclass
class LastModel:
    key: Any = None
    weights: Any = None


_last: ContextVar[LastModel | None] = ContextVar("last_model", default=None)


@contextmanager
def keeping_last_model(last: LastModel | None = None) -> Iterator[None]:
    """Give `last` to keep a model from one such block to the next."""
    token = _last.set(last or LastModel())
    try:
        yield
    finally:
        _last.reset(token)


def load_unless_kept(key: Any, load: Callable[[], Weights]) -> Weights:
    last = _last.get()
    if last is None:
        return load()
    if last.key == key:
        return last.weights
    unload_last_model()
    weights = load()
    last.key, last.weights = key, weights
    if has_checkpoint_code():  # the next model then runs in a worker, which needs the memory
        last.key, last.weights = "not kept", None
    return weights


def unload_last_model() -> None:
    last = _last.get()
    if last and last.key is not None:
        last.key = last.weights = None
        free_memory()
