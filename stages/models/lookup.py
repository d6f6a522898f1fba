"""Resolves a model's name to a folder or to a commit on the hub."""

import os
from pathlib import Path
from typing import Any

from stages.external import HubAnswer, Pins
from stages.files import read_json
from stages.messages import UserError
from stages.models.source import FolderModel, HubModel
from stages.scoring.context import context_of

_CONFIGS = ("config.json", "tokenizer_config.json")  # a repository that holds only a tokenizer has the second


def look_up(name: str, revision: str | None, pins: Pins) -> FolderModel | HubModel:
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    pins.watch([folder, folder / "config.json"])
    if name and folder.is_dir():
        return FolderModel(folder, _context_in(folder / "config.json"), pins)
    if folder.exists():
        raise UserError(f"{name!r} is no model. Give the folder that holds config.json and the weights, or a hub id.")
    revision = revision or "main"
    found = pins.ask_hub(
        f"model {name} {revision}", lambda: _ask_hub(name, revision), lambda: _ask_hub_cache(name, revision)
    )
    return HubModel(name, found["commit"], found["context"])


def _context_in(config: Path) -> int | None:
    if not config.exists():
        return None
    try:
        return context_of(read_json(config)).tokens
    except ValueError as error:
        raise UserError(f"{config} is not valid JSON: {error}") from None


def _describe(config: Path) -> dict[str, Any]:
    """The hub's cache keeps each commit's files in a folder of that name."""
    return {"commit": config.parent.name, "context": _context_in(config)}


def _ask_hub(name: str, revision: str) -> dict[str, Any]:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    failures = []
    for file in _CONFIGS:
        try:
            # The commit is asked for first, because a download retries for half a minute where there is no route.
            commit = get_hf_file_metadata(hf_hub_url(name, file, revision=revision), timeout=4).commit_hash
            path = Path(hf_hub_download(name, file, revision=commit or revision))
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            failures.append(str(error).strip().partition("\n")[0])
        else:
            return _describe(path)
    sweep = " For several models, add -m." if "," in name else ""
    raise UserError(
        f"{name!r} is not a folder, and the hub does not give it at revision {revision}: {failures[0]}\n"
        "Check the name, and log in with `hf auth login` for a gated model. For a machine with no network, run "
        f"`python -m stages.download` where there is one, or pull the team's results.{sweep}"
    )


def _ask_hub_cache(name: str, revision: str) -> HubAnswer | None:
    """What the hub's local cache knows, dated by the file in which it recorded the branch's commit."""
    from huggingface_hub import hf_hub_download

    for file in _CONFIGS:
        try:
            path = Path(hf_hub_download(name, file, revision=revision, local_files_only=True))
        except (OSError, ValueError):
            continue
        branch = path.parents[2] / "refs" / revision
        return HubAnswer(_describe(path), branch.stat().st_mtime if branch.exists() else 0)
    return None
