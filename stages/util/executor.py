"""Runs the parts of long work, here or on Ray, and checkpoints each. Also runs disk work on a second thread."""

import hashlib
import os
import socket
import sys
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from stages.messages import UserError, say
from stages.util.files import atomic_file

Task = TypeVar("Task")
Arrays = dict[str, np.ndarray]
PROXY_VARIABLES = ("http_proxy", "no_proxy")


@dataclass(frozen=True)
class Executor:
    """Says where work runs and where its checkpoints go. Neither changes the work's result."""

    kind: str = "local"  # or "ray"
    workers: int | None = None  # threads of a local run, or parts in flight on Ray; None for all that there are
    checkpoints: Path | None = None  # a folder for finished parts; it must belong to this work and these inputs alone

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


def on_ray(work: Callable[[Any], Any], tasks: list[Any], workers: int | None, gpu: bool) -> Iterator[Any]:
    """`work(task)` for each task, in order. With `gpu`, each part has a GPU to itself if the cluster has any."""
    ray = _connect()
    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0)) if gpu else 0
    slots = gpus if gpus else int(resources["CPU"])
    in_flight = workers if workers else 2 * slots
    proxies = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in PROXY_VARIABLES}

    # max_calls=0 keeps a GPU's worker, and so its model, from one part to the next.
    @ray.remote(num_gpus=min(gpus, 1), max_calls=0, max_retries=5, scheduling_strategy="SPREAD")
    def run(work: Callable[[Any], Any], task: Any) -> Any:
        os.environ.update(proxies)  # a worker reaches the hub as the driver does
        return work(task)

    shared = ray.put(work)
    pending: deque[Any] = deque()
    try:
        for task in tasks:
            pending.append(run.remote(shared, task))
            if len(pending) >= in_flight:
                yield ray.get(pending.popleft())
        while pending:
            yield ray.get(pending.popleft())
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise UserError(
            f"Ray gave up on a part: {error}\nThe same command carries on from the finished ones."
        ) from None


def has_joined_ray() -> bool:
    """Whether Ray would run on the caller's cluster, and not on a new one on this machine."""
    is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return is_running or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def ray_has_gpu() -> bool:
    return _connect().cluster_resources().get("GPU", 0) > 0


def disconnect_ray() -> None:
    """Leave Ray, so that it prints nothing after a command's last line."""
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """Variables under which a new Ray stays on loopback and contacts nobody.

    Even with usage reporting off, its head asks the cloud providers' metadata addresses where it is. So its plain HTTP
    is sent to a port of ours that refuses every connection.
    """
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps a node on loopback
            "http_proxy": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "no_proxy": "127.0.0.1,localhost",
        }


def _connect() -> Any:
    """Join the caller's Ray or RAY_ADDRESS, or else start one on this machine."""
    if find_spec("ray") is None:
        raise UserError("executor=ray needs Ray: install lmstages with its `ray` extra.")
    address, before = os.environ.get("RAY_ADDRESS") or "local", dict(os.environ)
    with private_environment() as private:
        changed = private if address == "local" else {}
        os.environ.update(changed)
        try:
            import ray

            if not ray.is_initialized():
                ray.init(address, include_dashboard=False, configure_logging=False, log_to_driver=False)
        finally:
            for name in changed:
                del os.environ[name]
            os.environ.update(before)
    return ray
