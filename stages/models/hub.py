"""What is asked of the hub about a model, and of the hub's local cache when there is no network."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stages.files import read_json, write_atomically
from stages.hub_client import patiently, timeout
from stages.messages import UserError
from stages.models import folder

# A download or a listing retries for half a minute where there is no route, so a question with this limit goes first.
_TIMEOUT = 4  # seconds


class HubRefuses(UserError):
    """Its message is the first line of the client's."""


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise HubRefuses(str(error).strip().partition("\n")[0]) from error


def small_file(repository: str, name: str, revision: str) -> Path:
    """The file, in a folder that is named after the commit. The cache notes which commit a branch points to."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    with _asking():
        url = hf_hub_url(repository, name, revision=revision)
        patiently(lambda: get_hf_file_metadata(url, timeout=timeout(_TIMEOUT)))
        return Path(patiently(lambda: hf_hub_download(repository, name, revision=revision)))


def listing(repository: str, revision: str) -> tuple[str, list[str]]:
    """The commit, and the names of its files."""
    from huggingface_hub import list_repo_files, model_info

    with _asking():
        commit = str(patiently(lambda: model_info(repository, revision=revision, timeout=timeout(_TIMEOUT))).sha)
        return commit, patiently(lambda: list_repo_files(repository, revision=commit))


def download(repository: str, name: str, commit: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        with _asking():
            return Path(patiently(lambda: hf_hub_download(repository, name, revision=commit)))
    except HubRefuses as error:
        raise UserError(f"Cannot download {name} of {repository}: {error}") from None


def fetch_checkpoint(repository: str, commit: str) -> None:
    """Download what loading reads: one form of the weights, the configs, the tokenizer and any code."""
    _, names = listing(repository, commit)
    others = [name for name in names if name.endswith((".py", "config.json")) and "/" not in name]
    for name in {*folder.main_weights_files(names), *filter(folder.is_tokenizer_file, names), *others}:
        path = download(repository, name, commit)
        if name.endswith(".index.json"):
            for shard in set(read_json(path)["weight_map"].values()):
                download(repository, shard, commit)


def cached_folder(repository: str, revision: str) -> Path | None:
    """The folder of the revision's files in the hub's cache, with those that have been downloaded."""
    branch = _cache_of(repository) / "refs" / revision
    path = _cache_of(repository) / "snapshots" / (branch.read_text().strip() if branch.is_file() else revision)
    return path if path.is_dir() else None


def note_branch(repository: str, revision: str, commit: str) -> None:
    """Record the branch's commit in the hub's cache, as a download by the branch's name does."""
    with suppress(OSError):  # a shared cache may be read-only
        if revision != commit:
            write_atomically(_cache_of(repository) / "refs" / revision, commit.encode())


def cached_at(repository: str, revision: str) -> float:
    """When the hub's cache recorded the branch's commit."""
    branch = _cache_of(repository) / "refs" / revision
    return branch.stat().st_mtime if branch.exists() else 0


def _cache_of(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
