"""Disk work on a second thread, so that the model need not wait for it."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any


@contextmanager
def in_background() -> Iterator[Callable[..., None]]:
    """Gives `start(function, *arguments)`, which first waits for the call before it. So does the end of the block.

    A call's error is raised at that point, and no more than one call's data waits in memory.
    """
    pending: list[Future[Any]] = []

    def start(function: Callable[..., Any], *arguments: Any) -> None:
        if pending:
            pending.pop().result()
        pending.append(pool.submit(function, *arguments))

    with ThreadPoolExecutor(1) as pool:
        yield start
        if pending:
            pending.pop().result()
