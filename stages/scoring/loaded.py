"""Keeps a loaded model from one run of a sweep to the next."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Model = TypeVar("Model")

_kept: ContextVar[list[tuple[Any, Any]] | None] = ContextVar("kept", default=None)


@contextmanager
def keeping_last_model() -> Iterator[None]:
    token = _kept.set([])
    try:
        yield
    finally:
        _kept.reset(token)


def load_once(key: Any, load: Callable[[], Model]) -> Model:
    """`load()`, or its last result if that is kept and had an equal key. Two models are never in memory together."""
    kept = _kept.get()
    if kept is None:
        return load()
    if kept and kept[0][0] != key:
        import torch

        kept.clear()
        gc.collect()  # a model with hooks is in a reference cycle
        torch.cuda.empty_cache()  # llama.cpp cannot use the memory that torch has set aside
    if not kept:
        kept.append((key, load()))
    return kept[0][1]
