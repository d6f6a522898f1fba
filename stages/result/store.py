"""Keeps results in `results/`, beside the cache's `files/` and `runs/`, where no clean-up of DVC's or ours looks.

    results/files/MD5                 a file of one or more results
    results/log/ID.TIME.HASH.json     a result's fields as it was first kept, or those that were changed later
    results/overlaps/TEXT.SAMPLE.json how much of a scored text a calibration sample or a corpus holds
    results/purged/ID                 marks a result whose files were deleted here. It is never pushed

No file is ever changed, and only a purge deletes one. So a push or a pull only adds files.
"""

import json
import os
import re
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.result.paths import paths_of, without_paths
from stages.store.dvc_cache import Listing, Store, is_hash
from stages.store.remote import Remote
from stages.util.files import hash_file, md5_of, read_cached_json

Fields = dict[str, Any]
_PARTS = ("files", "overlaps", "log")  # in the order of a transfer, so that a result arrives after its files
_NAMES = {"files": "[0-9a-f]{32}", "log": r"\w+\.\d+\.\w+\.json", "overlaps": r"[^.].*\.json", "purged": "[0-9a-f]+"}
_OWN_LABELS = ("name", "tags", "size_label")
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
            if result_id in found:
                _apply(change, found[result_id])
            elif "files" in change:
                start: Fields = {"id": result_id, "kept_at": change.get("asked_at"), "removed": False, "paths": {}}
                found[result_id] = start | {"successors": {}, "overruled": []} | change
        return found

    def change(self, result_id: str, values: Fields) -> None:
        """Record those of the values that are new. Each label is recorded alone, with the value that it had."""
        before = self.read()[result_id]
        entry = {key: value for key, value in values.items() if key not in _OWN_LABELS and value != before.get(key)}
        old, new = _flat_labels(before), _flat_labels(before | values)
        if changed := [key for key in old | new if old.get(key) != new.get(key)]:
            entry["relabelled"] = {key: [old.get(key), new.get(key)] for key in changed}
        if entry:
            self.write(result_id, entry)

    def write(self, result_id: str, fields: Fields, at: float | None = None) -> None:
        """Record a new result or a change.

        The entry is ordered after all earlier entries, whatever their clocks said.
        """
        times = [int(name.split(".")[1]) for name in self._names_in("log") if name.startswith(f"{result_id}.")]
        nanoseconds = max(time.time_ns(), max(times, default=0) + 1) if at is None else int(at * 1e9)
        if nanoseconds not in times:
            content = json.dumps(fields).encode()
            self._write(f"log/{result_id}.{nanoseconds:020}.{md5_of(content)[:8]}.json", content)

    def add_files(self, paths: dict[str, Path], listing: Listing, result_id: str = "") -> None:
        """Copy a result's files into the store. A hard link would let a write to the cache reach the result."""
        for name, md5 in listing.items():
            if not self._intact(md5):
                with self._writable.writing(self._writable.root / "results/files" / md5) as temporary:
                    shutil.copyfile(paths[name], temporary)
        if result_id in self.purged():
            os.unlink(self._names_in("purged")[result_id])

    def purged(self) -> set[str]:
        return set(self._names_in("purged"))

    def purge(self, result_ids: set[str]) -> None:
        """Delete these results' files, except those that another result has too."""
        for result_id in result_ids:
            self._write(f"purged/{result_id}", b"")
        for md5 in self._files_of_only(self.purged()):
            (self._writable.root / "results/files" / md5).unlink(missing_ok=True)

    def _files_of_only(self, result_ids: set[str]) -> set[str]:
        theirs, others = set[str](), set[str]()
        for result_id, fields in self.read().items():
            (theirs if result_id in result_ids else others).update(fields["files"].values())
        return theirs - others

    def file(self, md5: str, what: str) -> Path:
        if path := self._intact(md5):
            return path
        raise UserError(f"{what} is missing or damaged: {self._writable.root / 'results/files' / md5}. {_MEND}")

    def overlaps(self) -> dict[str, list[Fields]]:
        """The recorded overlaps, by one of the `overlap_keys` of the scored text."""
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
        faults, purged = [], self.purged()
        for fields in (one for one in results.values() if one["id"] not in purged):
            lost = [name for name, md5 in fields["files"].items() if md5 not in intact]
            faults += [f"{name} of the result {fields['name']} is missing or damaged." for name in lost]
            if fields["successors"].keys() - results.keys() - set(fields.get("withheld", [])):
                faults.append(f"The newest result named {fields['name']} is missing.")
        ids = {name.partition(".")[0] for name in self._names_in("log")}
        return faults + [f"The result with the id {one} is missing." for one in sorted(ids - results.keys())]

    def push(self, remote: Remote) -> int:
        """Send what the remote lacks. Of a removed result it gets only the removal, and only if it has the result."""
        root, results = remote.store.root / "results", self.read()
        there = {part: {path.name for path in remote.names(root / part)} for part in _PARTS}
        removed = {result_id for result_id, fields in results.items() if fields["removed"]}
        unsent = removed - {name.partition(".")[0] for name in there["log"]}
        for result_id in results.keys() - unsent:  # so that a colleague's `verify` does not miss such a successor
            if successors := sorted(unsent & results[result_id]["successors"].keys()):
                self.change(result_id, {"withheld": successors})
        texts = {key for fields in results.values() if not fields["removed"] for key in overlap_keys(fields)}
        withheld = self._files_of_only(removed)
        files = [path for path in root.glob("files/*") if is_hash(path.name) and path.name not in withheld]
        overlaps = [path for path in root.glob("overlaps/*.json") if path.name.partition(".")[0] in texts]
        new = [path for path in files + overlaps if path.name not in there[path.parent.name] and _is_whole(path)]
        remote.push(new)
        entries = {
            root / "log" / shared: content
            for name, (shared, content) in self._shared_log().items()
            if name.partition(".")[0] not in unsent and there["log"].isdisjoint((name, shared))
        }
        remote.push_contents(entries)
        return len(new) + len(entries)

    def _shared_log(self) -> dict[str, tuple[str, bytes]]:
        """Each entry of the log, with the name and content that a remote gets. Those hold no path of this machine."""
        results, shared = self.read(), {}
        for name, path in self._names_in("log").items():
            change, paths = _read_change(path), paths_of(results.get(name.partition(".")[0], {}))
            sent = without_paths({key: value for key, value in change.items() if key != "paths" or not value}, paths)
            content = Path(path).read_bytes() if sent == change else json.dumps(sent).encode()
            shared[name] = f"{name.rsplit('.', 2)[0]}.{md5_of(content)[:8]}.json", content
        return shared

    def pull(self, remote: Remote) -> int:
        """Fetch what is missing here, and any damaged file. A damaged log must be mended first."""
        unwanted = {shared for shared, _ in self._shared_log().values()} | self._files_of_only(self.purged())
        pulled = 0
        for part in _PARTS:
            names = remote.names(remote.store.root / "results" / part)
            names = [path for path in names if re.fullmatch(_NAMES[part], path.name) and path.name not in unwanted]
            new = [path for path in names if not (self._intact(path.name) if part == "files" else _is_whole(path))]
            remote.fetch(new, _matches_its_name)
            pulled += len(new)
        return pulled

    def mend_log(self, remote: Remote) -> int:
        """Replace each damaged entry by the remote's, whose hash differs if paths were taken out of it."""
        folder, mended = remote.store.root / "results/log", 0
        damaged = [path for path in map(Path, self._names_in("log").values()) if not _matches_its_name(path)]
        there = {path.name.rsplit(".", 2)[0]: path for path in remote.names(folder)} if damaged else {}
        for path in damaged:
            if twin := there.get(path.name.rsplit(".", 2)[0]):
                remote.fetch([twin], _matches_its_name)
                if _is_whole(twin):
                    mended += 1
                    if twin != path:
                        path.unlink()
        return mended

    def _intact(self, md5: str) -> Path | None:
        paths = (cache.root / "results/files" / md5 for cache in self.caches if is_hash(md5))
        return next((path for path in paths if self._writable.digests.matches(path, md5)), None)

    def _names_in(self, part: str) -> dict[str, str]:
        """Files that others leave there, such as Thumbs.db, are passed over."""
        found, is_ours = dict[str, str](), re.compile(_NAMES[part]).fullmatch
        for cache in self.caches:
            with suppress(FileNotFoundError), os.scandir(cache.root / "results" / part) as entries:
                found |= {entry.name: entry.path for entry in entries if is_ours(entry.name)}
        return found

    def _write(self, name: str, content: bytes) -> None:
        with self._writable.writing(self._writable.root / "results" / name) as temporary:
            temporary.write_bytes(content)


def text_key(fields: Fields) -> str:
    """A key that all results share which scored the same tokens."""
    return f"{fields['settings'].get('tokenizer')}-{fields['scored_digest']}"


def rows_key(digest: str) -> str:
    """A key that all results share which were scored on the same rows, under any protocol and tokenizer."""
    return f"rows-{digest}"


def overlap_keys(fields: Fields) -> list[str]:
    """The keys of a result's overlaps: with calibration samples, and with training corpora."""
    return [text_key(fields), *map(rows_key, (fields.get("rows_digest") or "").split())]


def _flat_labels(fields: Fields) -> Fields:
    tags = {f"tags.{name}": value for name, value in fields["tags"].items()}
    return {"name": fields["name"], "size_label": fields.get("size_label")} | tags


def _apply(change: Fields, result: Fields) -> None:
    """Apply a later entry of the log. Two homes that have the same entries get the same fields."""
    if "files" in change:  # a colleague made the result too, which must not undo a change
        change = {key: change[key] for key in (("turn",) if "turn" in change else ("asked_at", "removed"))}
    for key, value in change.items():
        if key == "turn":
            result[key] = max(result.get(key, 0), value)
        elif key == "successors":
            result[key] = result[key] | {one: max(turn, result[key].get(one, 0)) for one, turn in value.items()}
        elif key == "paths":
            result[key] = result[key] | value
        elif key == "relabelled":
            _relabel(value, result)
        else:
            result[key] = value


def _relabel(changes: dict[str, list[Any]], result: Fields) -> None:
    """A value that a change did not know of was set in another home meanwhile. It is recorded as overruled."""
    labels = _flat_labels(result)
    for key, (old, new) in changes.items():
        if labels.get(key) not in (old, new) and not os.path.isabs(str(labels.get(key))):
            result["overruled"] = [*result["overruled"], (key, labels.get(key), new)]
        labels[key] = new
    tags = {key[5:]: value for key, value in labels.items() if key.startswith("tags.") and value is not None}
    result |= {"name": labels["name"], "size_label": labels["size_label"], "tags": tags}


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
