"""Runs parts on Ray: as tasks on CPUs, or on one actor for each GPU, which keeps its model from part to part."""

import os
import socket
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

from stages.messages import UserError

PROXY_VARIABLES = ("http_proxy", "no_proxy")
MAX_RETRIES = 5  # of a part whose worker has died


def on_ray(work: Callable[[Any], Any], tasks: list[Any], workers: int | None, gpu: bool) -> Iterator[Any]:
    """`work(task)` for each task, in order. Work with `gpu` must be inside `keeping_gpus`."""
    ray = _connect()
    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0)) if gpu else 0
    proxies = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in PROXY_VARIABLES}
    shared = ray.put((work, proxies))
    try:
        if gpus:
            actors = _actors.get()
            assert actors is not None
            yield from actors.map(shared, tasks, min(gpus, workers or gpus))
        else:
            yield from _as_tasks(shared, tasks, workers or 2 * int(resources["CPU"]))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise UserError(
            f"Ray gave up on a part: {error}\nThe same command carries on from the finished ones."
        ) from None


def run_part(shared: tuple[Callable[[Any], Any], dict[str, str]], task: Any) -> Any:
    work, proxies = shared
    os.environ.update(proxies)  # a worker reaches the hub as the driver does
    return work(task)


def _as_tasks(shared: Any, tasks: list[Any], in_flight: int) -> Iterator[Any]:
    import ray

    run = ray.remote(max_retries=MAX_RETRIES, scheduling_strategy="SPREAD")(run_part)
    pending: deque[Any] = deque()
    for task in tasks:
        pending.append(run.remote(shared, task))
        if len(pending) >= in_flight:
            yield ray.get(pending.popleft())
    while pending:
        yield ray.get(pending.popleft())


class GpuWorker:
    """An actor's code. A task would give its GPU back while its process still held the model."""

    def is_ready(self) -> None:
        pass

    def run_part(self, shared: Any, task: Any) -> Any:
        return run_part(shared, task)


class _GpuActors:
    """Actors that hold one GPU each. A part goes only to an actor that has started, since other jobs may hold GPUs."""

    def __init__(self) -> None:
        self._idle: list[Any] = []  # the one that was used last comes last, and is used first
        self._calls: dict[Any, tuple[Any, int | None]] = {}  # each unfinished call's actor, and its task if it has one

    def map(self, shared: Any, tasks: list[Any], max_actors: int) -> Iterator[Any]:
        import ray

        self._calls = {call: (actor, None) for call, (actor, _) in self._calls.items()}  # a failed run's calls
        waiting, results, deaths = deque(range(len(tasks))), dict[int, Any](), Counter[int]()
        for wanted in range(len(tasks)):
            while True:
                # Results wait in memory for their turn, so no actor may get far ahead.
                while self._idle and waiting and waiting[0] < wanted + 2 * max_actors:
                    actor, index = self._idle.pop(), waiting.popleft()
                    self._calls[actor.run_part.remote(shared, tasks[index])] = (actor, index)
                for _ in range(min(max_actors, len(tasks)) - len(self._idle) - len(self._calls)):
                    actor = ray.remote(num_gpus=1, num_cpus=0)(GpuWorker).remote()
                    self._calls[actor.is_ready.remote()] = (actor, None)
                if wanted in results:
                    break
                (call,), _ = ray.wait(list(self._calls))
                actor, finished = self._calls.pop(call)
                self._idle.append(actor)
                if finished is None:
                    continue
                try:
                    results[finished] = ray.get(call)
                except ray.exceptions.RayActorError:
                    ray.kill(self._idle.pop())
                    deaths[finished] += 1
                    if deaths[finished] > MAX_RETRIES:
                        raise
                    waiting.appendleft(finished)
            yield results.pop(wanted)

    def release(self) -> None:
        for actor in [*self._idle, *(actor for actor, _ in self._calls.values())]:
            if (ray := sys.modules["ray"]).is_initialized():
                ray.kill(actor)


_actors: ContextVar[_GpuActors | None] = ContextVar("gpu_actors", default=None)


@contextmanager
def keeping_gpus() -> Iterator[None]:
    """Keep the GPUs that parts have taken, and the models on them, until the outermost such block ends."""
    if _actors.get() is not None:
        yield
        return
    token = _actors.set(actors := _GpuActors())
    try:
        yield
    finally:
        _actors.reset(token)
        actors.release()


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
