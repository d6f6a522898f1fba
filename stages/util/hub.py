"""The one wrapper around the hub's client. It retries on 429 and 5xx, and only a 404 means that a file is missing."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from stages.messages import UserError, say
from stages.util.external import HubAnswer

Answer = TypeVar("Answer")
WAITS = (1, 2, 4, 8, 8)  # seconds, as in the client's downloads
MAX_WAIT = 310  # seconds; the hub counts requests in windows of five minutes
DATASET_TIMEOUT = 8  # seconds of silence after which a dataset's server counts as unreachable
_BUSY = (429, 500, 502, 503, 504)
_CONNECT, _READ = 4, 15  # seconds; a hub that is out of reach fails sooner than one that is slow


class HubError(UserError):
    """A request to the hub failed. The message is the first line of the client's error."""


@contextmanager
def as_hub_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise HubError(str(error).strip().partition("\n")[0]) from error


def with_retries(request: Callable[[], Answer]) -> Answer:
    """Retry a hub request on 429 and 5xx. A hub that cannot be reached fails at once."""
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
    cached = cached_file(repository, name, commit)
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


def commit_of(repository: str, revision: str) -> str:
    """The commit that the revision points to now. Requests for a file have the higher rate limit, so one goes first."""
    commit = file_commit(repository, "config.json", revision)
    if commit is None:
        from huggingface_hub import model_info  # which imports the hub's whole API

        with as_hub_error():
            commit = str(with_retries(lambda: model_info(repository, revision=revision, timeout=model_timeout())).sha)
    return commit


def file_names(repository: str, commit: str) -> list[str]:
    from huggingface_hub import list_repo_files

    commit_of(repository, commit)  # a listing has no timeout of its own
    with as_hub_error():
        return with_retries(lambda: list_repo_files(repository, revision=commit))


def dataset_listing(repository: str, revision: str | None) -> tuple[Any, list[Any]]:
    """A dataset's description, and the files and folders of its commit."""
    from huggingface_hub import HfApi

    api = HfApi()
    info = with_retries(lambda: api.dataset_info(repository, revision=revision, timeout=timeout(DATASET_TIMEOUT)))
    options: dict[str, Any] = {"revision": info.sha, "repo_type": "dataset", "recursive": True}
    return info, with_retries(lambda: list(api.list_repo_tree(repository, **options)))


def download_dataset_file(repository: str, name: str, revision: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Ask once first: the download itself retries an unreachable hub for minutes.
    url = hf_hub_url(repository, name, repo_type="dataset", revision=revision)
    with_retries(lambda: get_hf_file_metadata(url, timeout=timeout(DATASET_TIMEOUT)))
    return Path(with_retries(lambda: hf_hub_download(repository, name, repo_type="dataset", revision=revision)))


def cached_file(repository: str, name: str, revision: str, kind: str = "model") -> Any:
    """The file's path in the hub's cache, None if the cache does not know, or a marker if there is no such file."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(repository, name, revision=revision, repo_type=kind)


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def show_download_bars() -> None:
    from huggingface_hub.utils import enable_progress_bars

    enable_progress_bars()


def remember_branch(repository: str, revision: str, commit: str) -> None:
    """Ask for a file by the branch's name, so that the client records the branch's commit for offline use."""
    from huggingface_hub import hf_hub_download

    known = cached_commit(repository, revision)
    if revision != commit and (known is None or known.content["commit"] != commit):
        with suppress(Exception):  # the repository may have no such file, and a shared cache may be read-only
            hf_hub_download(repository, "config.json", revision=revision)


def cached_folder(repository: str, revision: str) -> Path | None:
    """The folder of the revision's files in the hub's cache, with those that have been downloaded."""
    branch = _cache_of(repository) / "refs" / revision
    path = _cache_of(repository) / "snapshots" / (branch.read_text().strip() if branch.is_file() else revision)
    return path if path.is_dir() else None


def cached_commit(repository: str, revision: str) -> HubAnswer | None:
    """The commit that the hub's cache has for a branch, and when it recorded that."""
    snapshot, branch = cached_folder(repository, revision), _cache_of(repository) / "refs" / revision
    if snapshot is None:
        return None
    return HubAnswer({"commit": snapshot.name}, branch.stat().st_mtime if branch.exists() else 0)


def _cache_of(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
