"""What is asked of the hub about a model, and of the hub's local cache when there is no network."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.external import HubAnswer
from stages.files import read_json, write_atomically
from stages.hub_client import HubError, as_hub_error, download, file_commit, model_timeout, optional_file, with_retries
from stages.models import folder


def commit_of(repository: str, revision: str) -> str:
    """The commit that the revision points to now. Requests for a file have the higher rate limit, so one goes first."""
    from huggingface_hub import model_info

    commit = file_commit(repository, "config.json", revision)
    if commit is None:
        with as_hub_error():
            commit = str(with_retries(lambda: model_info(repository, revision=revision, timeout=model_timeout())).sha)
    return commit


def file_names(repository: str, commit: str) -> list[str]:
    from huggingface_hub import list_repo_files

    commit_of(repository, commit)  # a listing has no timeout of its own
    with as_hub_error():
        return with_retries(lambda: list_repo_files(repository, revision=commit))


def describe(repository: str, commit: str) -> dict[str, Any]:
    """As `folder.describe`. A repository may hold a model, an adapter, or only a tokenizer."""

    def has(name: str) -> bool:
        return file_commit(repository, name, commit) is not None

    def path_of(name: str) -> Path | None:
        return optional_file(repository, name, commit)

    config, adapter = path_of("config.json"), path_of(folder.ADAPTER_CONFIG)
    if not (config or adapter or has(folder.TOKENIZER_CONFIG)):
        raise HubError("It has no config.json there.")
    return folder.describe(config, adapter, has) | {"two_forms": folder.two_forms(path_of, has)}


def fetch_checkpoint(repository: str, commit: str) -> None:
    """Download what loading reads: one form of the weights, the configs, the tokenizer and any code."""
    names = file_names(repository, commit)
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


def cached_commit(repository: str, revision: str) -> HubAnswer | None:
    """The commit that the hub's cache has for a branch, and when it recorded that."""
    snapshot, branch = cached_folder(repository, revision), _cache_of(repository) / "refs" / revision
    if snapshot is None:
        return None
    return HubAnswer({"commit": snapshot.name}, branch.stat().st_mtime if branch.exists() else 0)


def cached_description(repository: str, commit: str) -> HubAnswer | None:
    """What the cache says of a model that was used before. A config.json alone may be left from a failed request.

    A config.json that is not in the cache may still exist, so what it would say is left out.
    """
    snapshot = cached_folder(repository, commit)
    if snapshot is None or {path.name for path in snapshot.iterdir()} <= {"config.json"}:
        return None
    found = folder.describe_folder(snapshot)
    if not (snapshot / "config.json").exists():
        found = {"adapter": found["adapter"]} if "adapter" in found else {}
    return HubAnswer(found, 0)


def cached_ggufs(repository: str, commit: str) -> HubAnswer | None:
    snapshot = cached_folder(repository, commit)
    if snapshot is None:
        return None
    return HubAnswer({"files": sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf"))}, 0)


def note_branch(repository: str, revision: str, commit: str) -> None:
    """Record the branch's commit in the hub's cache, as a download by the branch's name does."""
    with suppress(OSError):  # a shared cache may be read-only
        if revision != commit:
            write_atomically(_cache_of(repository) / "refs" / revision, commit.encode())


def _cache_of(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
