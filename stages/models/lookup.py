"""Finds the kind of a model: a folder, a file, a commit on the hub, a server or an object in memory."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.models import folder, hub
from stages.models.awaited import AwaitedModel
from stages.models.checkpoint import Adapter, Checkpoint
from stages.models.exported import ExportedReference
from stages.models.gguf import GgufModel, files_of_type
from stages.models.mlx import MlxCheckpoint, MlxModule, is_mlx_module
from stages.models.model import Model, is_url
from stages.models.served import ServedModel
from stages.scoring.reference_file import SUFFIX, is_reference_file
from stages.util.external import Pins
from stages.util.gguf_file import is_gguf
from stages.util.hub import HubError, file_names
from stages.util.libraries import library_version

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def look_up(name: str, revision: str | None, pins: Pins, *, is_scored: bool = False) -> Model:
    """Find the model that a name stands for.

    `is_scored` says that its weights are needed, and not only its tokenizer.
    """
    if is_url(name):
        pins.forbid_memo()
        return pins.once(("server", name), lambda: ServedModel.at(name))
    if re.fullmatch(r"[\w.-]+:\d+(/v1/?)?", name) and not os.path.exists(name):
        raise UserError(f"For a server, write its whole URL: http://{name}")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    pins.watch([path, path / "config.json", path / folder.ADAPTER_CONFIG])
    if name and path.is_dir():
        _check_is_no_folder_of_ggufs(name, path)
        description = folder.describe_folder(path)
        # transformers can run most of the folders that MLX saved without quantizing them.
        is_mlx = description["is_packed_by_mlx"] or (library_version("mlx-lm") and folder.is_saved_by_mlx(path))
        own = (MlxCheckpoint if is_mlx else Checkpoint)(str(path), None, description)
        return own if folder.has_whole_weights(path) else _with_base(own, pins, is_scored)
    if path.is_file() and is_reference_file(path):
        return ExportedReference(str(path))
    if path.is_file() and (path.suffix == ".gguf" or is_gguf(path)):
        model = GgufModel(str(path))
        pins.watch(model.file.paths)
        return model
    if path.exists():
        raise UserError(f"{name!r} is no model. Give the folder that holds config.json, a GGUF file or a hub id.")
    repository = name.partition(":")[0]
    if not _HUB_ID.fullmatch(repository) or repository.endswith((".gguf", SUFFIX)):
        raise UserError(
            f"{name!r} is not a folder or a file ({path} does not exist), nor a hub id such as org/repo or "
            "org/repo:Q8_0."
        )
    try:
        return _on_hub(name, revision or "main", pins, is_scored)
    except HubError as cause:
        raise UserError(
            f"{name!r} is not a folder ({path} does not exist), and the hub does not give it at revision "
            f"{revision or 'main'}: {cause}\nCheck the name, and log in with `hf auth login` for a gated model. A "
            "repository of GGUF files needs a type, as in org/repo:Q8_0. For a machine with no network, run `lmstages "
            "download --weights` where there is one, or pull the team's results."
        ) from None


def awaited(path: str) -> Model:
    return AwaitedModel(path)


def in_memory(model: Any, fingerprint_seqlen: int | None = None) -> Model:
    from stages.models.memory import MemoryModel  # this imports torch

    return MlxModule(model) if is_mlx_module(model) else MemoryModel(model, fingerprint_seqlen)


def with_tokenizer_files(model: Model | None, pins: Pins) -> Model | None:
    """The checkpoint that the model is or was loaded from, if that can be found and has a tokenizer."""
    if model and model.origin:
        with suppress(UserError):
            model = look_up(model.origin, None, pins)
    if not isinstance(model, Checkpoint):
        return None
    return None if list(model.tokenizer_files(pins).key.get("files", [])) == ["config.json"] else model


def _on_hub(name: str, revision: str, pins: Pins, is_scored: bool) -> Model:
    """Look a model up on the hub. A branch's commit is asked for apart from the commit's files, which never change."""
    repository, _, tag = name.partition(":")
    commit = revision if re.fullmatch("[0-9a-f]{40}", revision) else pins.model_commit(repository, revision, is_scored)
    if is_reference_file(tag):
        return ExportedReference(name, commit)
    if tag:
        listing = pins.ask_hub(
            f"GGUF files in {repository} {commit}",
            lambda: {"files": [name for name in file_names(repository, commit) if name.endswith(".gguf")]},
            lambda: hub.cached_ggufs(repository, commit),
        )
        return GgufModel(name, commit, tuple(files_of_type(repository, tag, listing["files"])))
    description = pins.ask_hub(
        f"description of {repository} {commit}",
        lambda: hub.describe(repository, commit),
        lambda: hub.cached_description(repository, commit),
    )
    kind = MlxCheckpoint if description.get("is_packed_by_mlx") else Checkpoint
    return _with_base(kind(name, commit, description), pins, is_scored)


def _check_is_no_folder_of_ggufs(name: str, path: Path) -> None:
    files = sorted(path.glob("*.gguf"))
    if files and not any((path / config).exists() for config in ("config.json", folder.TOKENIZER_CONFIG)):
        raise UserError(f"{name!r} is a folder of GGUF files. Name one, such as {os.path.join(name, files[0].name)}.")


def _with_base(own: Checkpoint, pins: Pins, is_scored: bool) -> Checkpoint:
    """The model itself or, if it is an adapter, the adapter on its base."""
    adapter = own.description.get("adapter")
    if adapter is None:
        return own
    if adapter.get("is_for_mlx"):
        raise UserError(f"{own.name} is an adapter for MLX. Merge it with `mlx_lm.fuse`, and name the merged folder.")
    if not adapter["base"] or os.path.abspath(adapter["base"]) == os.path.abspath(own.name):
        raise UserError(f"{own.name} names no base in its adapter_config.json. Set base_model_name_or_path.")
    try:
        base = look_up(adapter["base"], adapter["revision"], pins, is_scored=is_scored)
    except UserError as error:
        raise UserError(f"Cannot find the base that the adapter_config.json of {own.name} names. {error}") from None
    if type(base) is not Checkpoint:
        raise UserError(f"The base of the adapter {own.name} is {base.name}, which is not a whole checkpoint.")
    return Adapter(own.name, own.commit, own.description, base=base)
