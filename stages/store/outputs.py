"""The stages' cached outputs: their manifests, and the folders in which they are checked out."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stages.store.digests import Digests
from stages.store.dvc_cache import Listing, Record, Store, hash_of, is_hash
from stages.store.locks import clean_lock
from stages.util.files import atomic_path, json_bytes, read_cached_json, temporary_name

FORMAT = 4
# These stages' files are large, so their folders hold hard links. Any other folder holds copies, since users may write
# to it, and a link would carry that into the cache.
LINKED = ("tokenizer", "download", "detokenize", "tokenize", "replies", "chunk", "reference", "score")


@dataclass(frozen=True)
class StoredOutput:
    store: Store
    record: Record
    listing: Listing
    manifest: dict[str, Any]

    @property
    def stage(self) -> str:
        return self.manifest["stage"]

    @property
    def counts(self) -> dict[str, Any]:
        return self.manifest["counts"]

    @cached_property
    def tree(self) -> str:
        return hash_of(self.listing)

    @property
    def hashes(self) -> list[str]:
        return [*self.listing.values(), self.tree]

    @property
    def folder_name(self) -> str:
        return f"{self.stage}-{self.tree[:16]}"


def is_stage_run(record: Record) -> bool:
    """Whether one of our stages wrote the record. The cache may also serve other pipelines."""
    outputs = record.outputs
    return record.command.startswith("python -m stages.") and len(outputs) == 1 and is_hash(outputs[0])


def is_of_stage(record: Record, stage: str) -> bool:
    return record.command.startswith(f"python -m stages.{stage} ")


def open_output(store: Store, record: Record) -> StoredOutput | None:
    """The record's result, if its listing and manifest are here and agree. Its other files may be missing."""
    listing = store.listing(record.outputs[0]) if is_stage_run(record) else None
    if not listing or "manifest.json" not in listing or not store.has(listing["manifest.json"]):
        return None
    manifest = read_cached_json(store.path(listing["manifest.json"]))
    outputs = {name: md5 for name, md5 in listing.items() if name != "manifest.json"}
    if not isinstance(manifest, dict) or manifest.get("outputs") != outputs:
        return None
    if not str(manifest.get("stage")).isalpha():  # it becomes a folder's name
        return None
    return StoredOutput(store, record, listing, manifest)


def all_outputs(store: Store) -> list[StoredOutput]:
    """An output for each record, the most recently used first. Several records may hold the same folder."""
    results = (open_output(store, record) for record in store.records())
    return [result for result in results if result]


def write_manifest(folder: Path, digests: Digests, content: dict[str, Any]) -> Listing:
    """Add the manifest to a finished folder, and list the folder."""
    files = (path for path in folder.rglob("*") if path.is_file())
    outputs = {path.relative_to(folder).as_posix(): digests.of(path, finished=True) for path in files}
    (folder / "manifest.json").write_bytes(json_bytes({"format": FORMAT, "outputs": outputs} | content))
    return outputs | {"manifest.json": digests.of(folder / "manifest.json", finished=True)}


def check_out(result: StoredOutput, writable: Store, part: Listing | None = None) -> Path:
    """A folder with the result's files, or with only `part` of them. They must be in its store.

    It lies in that store's state folder. If that is read-only and lacks it, it lies in the state folder of `writable`.
    """
    listing, name = result.listing, result.folder_name
    if part is not None and part != listing:
        listing, name = part, f"input-{hash_of(part)[:16]}"
    folder = result.store.state / "results" / name
    with clean_lock(result.store), suppress(OSError):
        os.utime(folder)  # `clean` goes by this time
    if not _changed_files(folder, listing, result.store.digests):
        return folder
    if not result.store.is_writable:
        folder = writable.state / "results" / name
    check_out_into(folder, result, listing)
    return folder


def check_out_into(folder: Path, result: StoredOutput, listing: Listing) -> None:
    """Make the folder or, if it exists, put back each file that is missing or changed."""
    store, copy = result.store, result.stage not in LINKED
    if folder.exists():
        for name in _changed_files(folder, listing, store.digests):
            with atomic_path(folder / name) as temporary:
                store.digests.link(store.path(listing[name]), temporary, copy=copy)
            store.digests.remember(folder / name, listing[name])
        return
    temporary = temporary_name(folder)
    try:
        for name, md5 in listing.items():
            store.digests.link(store.path(md5), temporary / name, copy=copy)
        try:
            temporary.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process was first
                raise
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _changed_files(folder: Path, listing: Listing, digests: Digests) -> list[str]:
    return [name for name, md5 in listing.items() if not digests.matches(folder / name, md5)]
