"""Keeps results in `results/`, beside the cache's `files/` and `runs/`, where no clean-up of DVC's or ours looks.

    results/files/MD5                 a file of one or more results
    results/log/ID.TIME.HASH.json     a result's fields as it was first kept, or those that were changed later
    results/overlaps/TEXT.SAMPLE.json how much of a scored text a calibration sample holds

No file is ever changed or deleted, so a push or a pull is a union of files, and a removal can be undone.
"""

import json
import os
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.store.dvc_cache import Listing, Store, is_hash
from stages.store.remote import Remote
from stages.util.files import hash_file, md5_of, read_cached_json

Fields = dict[str, Any]
_PARTS = ("files", "overlaps", "log")  # in the order of a transfer, so that a result arrives after its files
_MEND = "`lmstages cache pull` or the result's own command mends it."


class ResultStore:
    def __init__(self, caches: list[Store]) -> None:
        """All the caches are read, and the last is written to."""
        self.caches, self._writable = caches, caches[-1]

    def read(self) -> dict[str, Fields]:
        """Each result's fields by its id, with its changes applied in the order in which they were made."""
        found: dict[str, Fields] = {}
        for name, path in sorted(self._names_in("log").items()):
            result_id, change = name.partition(".")[0], _read_change(path)
            if result_id in found and "files" in change:  # a colleague made it too, which must not undo new labels
                change = {key: change[key] for key in ("asked_at", "removed")}
            if result_id in found or "files" in change:
                found[result_id] = found.get(result_id, {"id": result_id, "kept_at": change.get("asked_at")}) | change
        return found

    def write(self, result_id: str, fields: Fields, at: float | None = None) -> None:
        """Record a new result or a change.

        The entry is ordered after all earlier entries, whatever their clocks said.
        """
        times = [int(name.split(".")[1]) for name in self._names_in("log") if name.startswith(f"{result_id}.")]
        nanoseconds = max(time.time_ns(), max(times, default=0) + 1) if at is None else int(at * 1e9)
        if nanoseconds not in times:
            content = json.dumps(fields).encode()
            self._write(f"log/{result_id}.{nanoseconds:020}.{md5_of(content)[:8]}.json", content)

    def add_files(self, paths: dict[str, Path], listing: Listing) -> None:
        """Copy a result's files into the store. A hard link would let a write to the cache reach the result."""
        for name, md5 in listing.items():
            if not self._intact(md5):
                with self._writable.writing(self._writable.root / "results/files" / md5) as temporary:
                    shutil.copyfile(paths[name], temporary)

    def file(self, md5: str, what: str) -> Path:
        if path := self._intact(md5):
            return path
        raise UserError(f"{what} is missing or damaged: {self._writable.root / 'results/files' / md5}. {_MEND}")

    def overlaps(self) -> dict[str, list[Fields]]:
        """The recorded overlaps with calibration samples, by the key of the scored text."""
        found: dict[str, list[Fields]] = defaultdict(list)
        for name, path in sorted(self._names_in("overlaps").items()):
            found[name.partition(".")[0]] += filter(None, [read_cached_json(Path(path))])
        return found

    def add_overlap(self, text: str, sample: str, overlap: Fields) -> None:
        self._write(f"overlaps/{text}.{sample}.json", json.dumps(overlap).encode())

    def damage(self) -> list[str]:
        """Hash every file afresh, and describe each fault."""
        if broken := [path for path in self._names_in("log").values() if not _matches_its_name(Path(path))]:
            return [f"{path} is damaged." for path in broken]
        results, paths = self.read(), self._names_in("files")
        intact = {md5 for md5, path in paths.items() if _matches_its_name(Path(path))}
        faults = []
        for fields in results.values():
            lost = [name for name, md5 in fields["files"].items() if md5 not in intact]
            faults += [f"{name} of the result {fields['name']} is missing or damaged." for name in lost]
            if fields.get("replaced_by") not in (None, *results):
                faults.append(f"The newest result named {fields['name']} is missing.")
        ids = {name.partition(".")[0] for name in self._names_in("log")}
        return faults + [f"The result with the id {one} is missing." for one in sorted(ids - results.keys())]

    def push(self, remote: Remote) -> int:
        pushed = 0
        for part in _PARTS:
            folder = remote.store.root / "results" / part
            new = sorted(set(folder.glob("[!.]*")) - set(remote.names(folder)))
            remote.push(new := list(filter(_matches_its_name, new)))
            pushed += len(new)
        return pushed

    def pull(self, remote: Remote, *, only_damaged: bool = False) -> int:
        """Fetch what is missing here or damaged."""
        pulled = 0
        for part in _PARTS:
            names = remote.names(remote.store.root / "results" / part)
            new = [path for path in names if not (self._intact(path.name) if part == "files" else _is_whole(path))]
            new = [path for path in new if path.exists()] if only_damaged else new
            remote.fetch(new, _matches_its_name)
            pulled += len(new)
        return pulled

    def _intact(self, md5: str) -> Path | None:
        paths = (cache.root / "results/files" / md5 for cache in self.caches if is_hash(md5))
        return next((path for path in paths if self._writable.digests.matches(path, md5)), None)

    def _names_in(self, part: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for cache in self.caches:
            with suppress(FileNotFoundError), os.scandir(cache.root / "results" / part) as entries:
                found |= {entry.name: entry.path for entry in entries if entry.name[0] != "."}
        return found

    def _write(self, name: str, content: bytes) -> None:
        with self._writable.writing(self._writable.root / "results" / name) as temporary:
            temporary.write_bytes(content)


def _is_whole(path: Path) -> bool:
    return path.exists() and _matches_its_name(path)


def _matches_its_name(path: Path, content: Path | None = None) -> bool:
    """Whether the file, or `content` that is to take its place, has the hash in its name. An overlap has none."""
    if path.parent.name == "overlaps":
        return read_cached_json(content or path) is not None
    return hash_file(content or path).startswith(path.name.removesuffix(".json").rpartition(".")[2])


@lru_cache(maxsize=1 << 15)
def _read_change(path: str) -> Fields:
    with open(path, "rb") as file:
        content = file.read()
    if not path.endswith(f".{md5_of(content)[:8]}.json"):
        raise UserError(f"{path} is damaged. `lmstages cache pull` mends it; without a remote, delete it.")
    return json.loads(content)
