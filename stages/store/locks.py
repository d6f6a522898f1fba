"""File locks in the cache. The operating system frees a lock when its process ends, so none is ever judged stale."""

import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from stages.messages import say
from stages.store.dvc_cache import Store

_CLOCK_MARGIN = 2  # seconds by which a file's time may lag behind the clock


@contextmanager
def locked(store: Store, name: str, waiting_message: str | None = None) -> Iterator[None]:
    lock = _lock(store, name)
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        if waiting_message:
            say(waiting_message)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def clean_lock(store: Store) -> AbstractContextManager[None]:
    """The lock that `clean` holds while it works. A run takes the lock briefly to mark an output as in use."""
    return locked(store, "clean") if store.is_writable else nullcontext()


@contextmanager
def running(store: Store) -> Iterator[None]:
    """Announce a run, so that `clean` spares whatever has been used since it began."""
    name = f"running/{time.time():.3f}-{uuid.uuid4().hex}"
    lock = _lock(store, name)
    with clean_lock(store):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
        (store.root / "locks" / name).unlink(missing_ok=True)


def oldest_run(store: Store) -> float | None:
    """When the oldest run that is still going began. The caller must hold `clean_lock`."""
    starts = []
    for path in store.root.glob("locks/running/*"):
        try:
            with _lock(store, f"running/{path.name}").acquire(timeout=0):
                path.unlink(missing_ok=True)  # its process was killed
        except TimeoutError:
            starts.append(float(path.name.partition("-")[0]) - _CLOCK_MARGIN)
    return min(starts, default=None)


def _lock(store: Store, name: str) -> Any:
    from filelock import FileLock

    path = store.root / "locks" / name
    store.make_folder(path.parent)
    return FileLock(path, mode=0o666 if store.shared else 0o644)
