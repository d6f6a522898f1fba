"""What a model's repository on the hub holds, or what the hub's local cache says of it when there is no network."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stages.models import folder
from stages.util.external import HubAnswer
from stages.util.files import read_json
from stages.util.hub import HubError, cached_folder, download, file_commit, file_names, optional_file

_DOWNLOADS_AT_ONCE = 8


def describe(repository: str, commit: str) -> dict[str, Any]:
    """Describe a commit as `folder.describe` does. A repository may hold a model, an adapter, or only a tokenizer."""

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


def fetch_weights(repository: str, commit: str) -> Path:
    """Download the config and any safetensors weights, without a listing, and return their folder."""
    config = download(repository, "config.json", commit)
    single, index = folder.WEIGHTS_FILES[:2]
    if not optional_file(repository, single, commit) and (path := optional_file(repository, index, commit)):
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(lambda shard: download(repository, shard, commit), {*read_json(path)["weight_map"].values()}))
    return config.parent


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
