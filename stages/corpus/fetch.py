"""Lists a hub repository, and downloads a file and checks its hash."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stages.files import hash_file
from stages.hub_client import status_of, timeout, with_retries
from stages.libraries import http_get
from stages.messages import UserError, progress

TIMEOUT = 8  # seconds of silence after which a server counts as unreachable


def list_repo(repo: str, revision: str | None, advice: str) -> tuple[str, dict[str, str], list[dict[str, Any]]]:
    """The commit, each file's hash, and the subsets that the dataset card declares."""
    from huggingface_hub import HfApi

    api = HfApi()
    with _explain_failure(f"the file list of the dataset {repo}" + (f" at {revision}" if revision else ""), advice):
        info = with_retries(lambda: api.dataset_info(repo, revision=revision, timeout=timeout(TIMEOUT)))
        tree: list[Any] = with_retries(
            lambda: list(api.list_repo_tree(repo, revision=info.sha, repo_type="dataset", recursive=True))
        )
    files = {
        file.path: file.lfs["sha256"] if file.lfs else f"git:{file.blob_id}" for file in tree if hasattr(file, "lfs")
    }
    return str(info.sha), files, (info.card_data.get("configs") if info.card_data else None) or []


def fetch(origin: dict[str, str], name: str, digest: str, scratch: Path, advice: str) -> Path:
    """The file `name`, in the hub's cache or in `scratch`, with the given hash."""
    what = f"{name} from {origin['url'] if 'url' in origin else origin['repo']}"
    with _explain_failure(what, advice):
        if "url" in origin:
            path = _from_url(f"{origin['url']}/{name}", scratch / Path(name).name)
        elif (cached := _cached(origin, name)) and _digest(cached, digest) == digest:
            return cached
        else:
            for damaged in [cached.resolve(), cached] if cached else []:  # a link, and the file that it points to
                damaged.unlink(missing_ok=True)
            path = _from_hub(origin, name)
    if (found := _digest(path, digest)) != digest:
        raise UserError(f"{what} has the hash {found}, not the pinned {digest}, and was not used. {advice}")
    return path


def _cached(origin: dict[str, str], name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(origin["repo"], name, revision=origin["revision"], repo_type="dataset")
    return Path(found) if isinstance(found, str) else None


def _from_hub(origin: dict[str, str], name: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    repo, revision = origin["repo"], origin["revision"]
    # Ask once first: the download itself retries an unreachable hub for minutes.
    url = hf_hub_url(repo, name, repo_type="dataset", revision=revision)
    with_retries(lambda: get_hf_file_metadata(url, timeout=timeout(TIMEOUT)))
    return Path(with_retries(lambda: hf_hub_download(repo, name, repo_type="dataset", revision=revision)))


def _from_url(url: str, path: Path) -> Path:
    """Through the hub's client, which honours proxies and HF_HUB_OFFLINE. It is given no token here."""
    with http_get(url, TIMEOUT) as (response, blocks):
        response.raise_for_status()
        size = int(response.headers["Content-Length"]) if "Content-Length" in response.headers else None
        with path.open("wb") as file, progress(path.name, size, "B") as bar:
            for block in blocks:
                bar.update(file.write(block))
    return path


def _digest(path: Path, like: str) -> str:
    """SHA-256, or git's object id, which is all that the hub lists for small files."""
    if like.startswith("git:"):
        return "git:" + hash_file(path, "sha1", header=b"blob %d\0" % path.stat().st_size)
    return hash_file(path, "sha256")


@contextmanager
def _explain_failure(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class, and its HTTP library changes by version
        status = status_of(error)
        if status:
            cause = f"the server answered {status}"
        elif str(error):
            cause = str(error).partition("\n")[0]
        else:
            cause = type(error).__name__
        if status in (401, 403):
            cause += ", so it is gone, misspelt, or needs `hf auth login`"
        raise UserError(f"Could not fetch {what}: {cause.rstrip('.')}. {advice}") from error
