"""Resolves a model's name to a folder, a file or a commit on the hub."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.external import HubAnswer, Pins
from stages.files import read_json
from stages.gguf_file import is_gguf
from stages.messages import UserError
from stages.models import folder, hub
from stages.models.gguf import GgufModel, HubGguf, LocalGguf, files_of_type
from stages.models.source import AdapterModel, FolderModel, HubModel, SavedModel
from stages.scoring.context import context_of
from stages.scoring.engine import LOADING

NamedModel = SavedModel | GgufModel
_TOKENIZER_CONFIG = "tokenizer_config.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def look_up(name: str, revision: str | None, pins: Pins) -> NamedModel:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    pins.watch([path, path / "config.json", path / folder.ADAPTER_CONFIG])
    if name and path.is_dir():
        _check_is_no_folder_of_ggufs(name, path)
        found = _describe(path)
        own = FolderModel(path, found["context"], pins)
        return own if folder.has_whole_weights(path) else _with_base(own, found, pins)
    if path.is_file() and (path.suffix == ".gguf" or is_gguf(path)):
        return LocalGguf(path, pins)
    if path.exists():
        raise UserError(f"{name!r} is no model. Give the folder that holds config.json, a GGUF file or a hub id.")
    revision, (repository, _, tag) = revision or "main", name.partition(":")
    if not _HUB_ID.fullmatch(repository) or repository.endswith(".gguf"):
        sweep = " For several models, add -m." if "," in name else ""
        raise UserError(
            f"{name!r} is not a folder or a file ({path} does not exist), nor a hub id such as org/repo or "
            f"org/repo:Q8_0.{sweep}"
        )
    ask, ask_cache = (_ask_for_ggufs, _ask_cache_for_ggufs) if tag else (_ask_hub, _ask_hub_cache)
    try:
        found = pins.ask_hub(
            f"{'GGUF files of' if tag else 'model'} {repository} {revision}",
            lambda: ask(repository, revision),
            lambda: ask_cache(repository, revision),
        )
    except hub.HubRefuses as cause:
        raise UserError(
            f"{name!r} is not a folder ({path} does not exist), and the hub does not give it at revision {revision}: "
            f"{cause}\nCheck the name, and log in with `hf auth login` for a gated model. A repository of GGUF files "
            "needs a type, as in org/repo:Q8_0. For a machine with no network, run `python -m stages.download "
            "--weights` where there is one, or pull the team's results."
        ) from None
    if tag:
        return HubGguf(name, found["commit"], files_of_type(repository, tag, found["files"]))
    return _with_base(HubModel(name, found["commit"], found["context"]), found, pins)


def _check_is_no_folder_of_ggufs(name: str, path: Path) -> None:
    files = sorted(path.glob("*.gguf"))
    if files and not any((path / config).exists() for config in ("config.json", _TOKENIZER_CONFIG)):
        raise UserError(f"{name!r} is a folder of GGUF files. Name one, such as {os.path.join(name, files[0].name)}.")


def _with_base(own: SavedModel, found: dict[str, Any], pins: Pins) -> SavedModel:
    """The model itself or, if it is an adapter, it on its base."""
    adapter = found.get("adapter")
    if adapter is None:
        return own
    if not adapter["base"] or os.path.abspath(adapter["base"]) == os.path.abspath(own.name):
        raise UserError(f"{own.name} names no base in its adapter_config.json. Set base_model_name_or_path.")
    try:
        base = look_up(adapter["base"], adapter["revision"], pins)
    except UserError as error:
        raise UserError(f"Cannot find the base that the adapter_config.json of {own.name} names. {error}") from None
    if isinstance(base, AdapterModel | GgufModel):
        raise UserError(f"The base of the adapter {own.name} is {base.name}, which is not a whole checkpoint.")
    return AdapterModel(own, base, adapter["virtual_tokens"], adapter["has_tokenizer"])


def _describe(path: Path) -> dict[str, Any]:
    """What a request needs to know of a model's folder, which may be a commit's in the hub's cache."""
    found: dict[str, Any] = {"context": _context_in(path / "config.json")}
    if (path / folder.ADAPTER_CONFIG).exists():
        config = _read_config(path / folder.ADAPTER_CONFIG)
        found["adapter"] = {
            "base": config.get("base_model_name_or_path"),
            "revision": config.get("revision"),
            "virtual_tokens": config.get("num_virtual_tokens") or 0,
            "has_tokenizer": any((path / name).exists() for name in (_TOKENIZER_CONFIG, "tokenizer.json")),
        }
    return found


def _context_in(path: Path) -> int | None:
    """Where the file states no context, its model's class may, as it will when the model is loaded."""
    if not path.exists():
        return None
    config = _read_config(path)
    if (tokens := context_of(config).tokens) or "model_type" not in config:
        return tokens
    with LOADING, suppress(Exception):  # a config that transformers refuses is explained when the model is loaded
        from transformers import AutoConfig

        return context_of(AutoConfig.for_model(**config)).tokens
    return None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(read_json(path))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def _ask_hub(name: str, revision: str) -> dict[str, Any]:
    """A repository may hold a model, an adapter, or only a tokenizer."""
    paths: dict[str, Path] = {}
    failures = []
    for file in ("config.json", folder.ADAPTER_CONFIG, _TOKENIZER_CONFIG):
        if file == _TOKENIZER_CONFIG and list(paths) == ["config.json"]:
            break
        try:
            paths[file] = hub.small_file(name, file, revision)
        except hub.HubRefuses as failure:
            failures.append(failure)
    if not paths:
        raise failures[0]
    snapshot = next(iter(paths.values())).parent
    return {"commit": snapshot.name} | _describe(snapshot)


def _ask_hub_cache(name: str, revision: str) -> HubAnswer | None:
    snapshot = hub.cached_folder(name, revision)
    if snapshot is None:
        return None
    return HubAnswer({"commit": snapshot.name} | _describe(snapshot), hub.cached_at(name, revision))


def _ask_for_ggufs(repository: str, revision: str) -> dict[str, Any]:
    commit, names = hub.listing(repository, revision)
    hub.note_branch(repository, revision, commit)
    return {"commit": commit, "files": [name for name in names if name.endswith(".gguf")]}


def _ask_cache_for_ggufs(repository: str, revision: str) -> HubAnswer | None:
    snapshot = hub.cached_folder(repository, revision)
    if snapshot is None:
        return None
    files = sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf"))
    return HubAnswer({"commit": snapshot.name, "files": files}, hub.cached_at(repository, revision))
