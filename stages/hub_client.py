"""Requests to the hub. Metadata requests are retried on 429 and 5xx, and only a 404 means that a file is missing."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from stages.messages import UserError, say

Answer = TypeVar("Answer")
WAITS = (1, 2, 4, 8, 8)  # seconds, as in the client's downloads
MAX_WAIT = 310  # seconds; the hub counts requests in windows of five minutes
_BUSY = (429, 500, 502, 503, 504)
_CONNECT, _READ = 4, 15  # seconds; a hub that is out of reach fails sooner than one that is slow


class HubError(UserError):
    """Its message is the first line of the client's."""


@contextmanager
def as_hub_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise HubError(str(error).strip().partition("\n")[0]) from error


def with_retries(request: Callable[[], Answer]) -> Answer:
    """Ask again while the hub says that it is busy. One that is out of reach fails at once."""
    for usual_wait in WAITS:
        try:
            return request()
        except Exception as error:  # the client's errors share no base class
            if status_of(error) not in _BUSY or (wait := max(usual_wait, _wait_asked_by(error))) > MAX_WAIT:
                raise
            say(f"The hub answered {status_of(error)}. Asking again in {wait} s.")
            time.sleep(wait)
    return request()


def status_of(error: Exception) -> Any:
    return getattr(getattr(error, "response", None), "status_code", None)


def _wait_asked_by(error: Any) -> int:
    """In `RateLimit: "api";r=0;t=55`, r is the requests that are left and t the seconds until there are more."""
    headers = error.response.headers
    used_up = re.findall(r"r\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
    return max(map(int, used_up + re.findall(r"^\d+$", headers.get("Retry-After", ""))), default=0)


def timeout(usual: float) -> float:
    """Seconds of silence after which the hub counts as out of reach.

    Over an hour in the client's variable means that downloads should never give up, not that a run should hang here.
    """
    seconds = float(os.environ.get("HF_HUB_ETAG_TIMEOUT") or usual)
    return seconds if seconds <= 3600 else usual


def model_timeout() -> Any:
    return timeout(_CONNECT), timeout(_READ)


def file_commit(repository: str, name: str, revision: str) -> str | None:
    """The commit that a model's revision points to, or None if the file is not there."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with as_hub_error():
        url = hf_hub_url(repository, name, revision=revision)
        try:
            return with_retries(lambda: get_hf_file_metadata(url, timeout=model_timeout())).commit_hash
        except Exception as error:
            if status_of(error) != 404:
                raise
    return None


def optional_file(repository: str, name: str, commit: str) -> Path | None:
    """A model's file in the hub's cache, or None if the commit has no such file."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name, revision=commit)
    if cached is not None:  # the cache also records which files a commit lacks
        return Path(cached) if isinstance(cached, str) else None
    # The question goes first, since a download retries for half a minute where there is no route.
    return download(repository, name, commit) if file_commit(repository, name, commit) else None


def download(repository: str, name: str, commit: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        with as_hub_error():
            return Path(with_retries(lambda: hf_hub_download(repository, name, revision=commit)))
    except HubError as error:
        raise HubError(f"Cannot download {name} of {repository}: {error}") from None
