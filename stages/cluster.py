"""Runs the parts of a stage as Ray tasks. Ray schedules them, and retries those whose worker died."""

import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from stages.messages import UserError

PROXY_VARIABLES = ("http_proxy", "no_proxy")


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


def is_joined() -> bool:
    """Whether Ray would run on the caller's cluster, and not on a new one on this machine."""
    is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return is_running or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def has_gpu() -> bool:
    return _connect().cluster_resources().get("GPU", 0) > 0


def disconnect() -> None:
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
