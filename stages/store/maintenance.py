"""Work on the whole cache: sharing it with a remote, checking it, and cleaning it up."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

from stages.messages import progress
from stages.store import locks
from stages.store.digests import stamp
from stages.store.dvc_cache import Record, Store, hash_of
from stages.store.notes import is_note
from stages.store.outputs import StoredOutput, all_outputs, is_of_stage, is_stage_run, open_output
from stages.store.remote import Remote
from stages.util.files import hash_file

DAY = 86400
SCORE_STAGES = ("score", "evaluate")  # these are small, and take the longest to make again


def push(store: Store, remote: Remote, withheld: set[str]) -> int:
    """Send every intact output but the `withheld` trees, and count the new files. A record goes after its data."""
    results = [one for one in all_outputs(store) if one.tree not in withheld and store.has_all(one.hashes)]
    files = {store.path(md5) for result in results for md5 in result.listing.values()}
    trees = {store.path(result.tree) for result in results}
    records = {result.record.path for result in results} | {
        record.path for record in store.records() if is_note(record)
    }
    in_remote = {*remote.names(store.root / "files/md5"), *remote.names(store.root / "runs")}
    pushed = 0
    for paths in (files, trees, records):
        remote.push(sorted(paths - in_remote))
        pushed += len(paths - in_remote)
    return pushed


def pull(store: Store, remote: Remote) -> int:
    """Fetch every result that the remote has, and count the files of data."""
    remote.pull_records()
    records = list(filter(is_stage_run, store.records()))
    trees = remote.pull(tree for record in records for tree in record.outputs)
    return trees + remote.pull(md5 for record in records for md5 in _hashes(store, record))


def verify(store: Store) -> tuple[int, list[Path]]:
    """Hash every result's files afresh, and remove the damaged ones. Gives the number checked, and those removed."""
    records = store.records()
    trees = {tree for record in filter(is_stage_run, records) for tree in record.outputs}
    damaged = sorted(set(store.root.glob("runs/*/*/[!.]*")) - {record.path for record in records})
    damaged += [store.path(tree) for tree in trees if store.path(tree).exists() and store.listing(tree) is None]
    hashes = {md5 for tree in trees for md5 in _files_in(store, tree) if store.path(md5).exists()}
    with progress("Verifying", len(hashes), "file") as bar:
        for md5 in hashes:
            if hash_file(store.path(md5)) != md5:
                damaged.append(store.path(md5))
            bar.update()
    for path in damaged:
        path.unlink(missing_ok=True)
    store.unpacked.distrust_all()
    if damaged:
        shutil.rmtree(store.digests.folder, ignore_errors=True)  # a result folder may hold a link to a damaged file
    return len(hashes) + len(trees), damaged


@dataclass(frozen=True)
class Garbage:
    records: list[Record]
    paths: list[Path]

    @property
    def size(self) -> int:
        """The total size in bytes. A file with several hard links counts once."""
        files = (file for path in self.paths for file in (path, *path.rglob("*")) if file.is_file())
        return sum({status.st_ino: status.st_size for status in map(Path.stat, files)}.values())

    def remove(self) -> None:
        for path in self.paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def find_garbage(store: Store, dvc_lock: Path, days: float, *, scores: bool) -> Garbage:
    """Find outputs unused for `days`, and what killed runs left. The caller must hold `locks.clean_lock`.

    This spares other pipelines' data, what `dvc_lock` names, and what a run in progress has used. It spares scores and
    evaluations too, unless `scores` is set.
    """
    oldest_run = locks.oldest_run(store)
    cutoff = time.time() - days * DAY
    if oldest_run is not None:
        cutoff = min(cutoff, oldest_run)
    pinned = _trees_in_lock_file(dvc_lock)

    old: list[Record] = []
    kept: list[Record] = []
    for record in store.records():
        is_figure = any(is_of_stage(record, stage) for stage in SCORE_STAGES)
        is_spared = not is_stage_run(record) or record.outputs[0] in pinned or (is_figure and not scores)
        if record.last_use < cutoff and not is_spared:
            old.append(record)
        else:
            kept.append(record)

    needed = {md5 for record in kept for md5 in _hashes(store, record)}
    unused = {md5 for record in old for md5 in _hashes(store, record)} - needed
    paths = [record.path for record in old]
    paths += sorted(store.path(md5) for md5 in unused if store.path(md5).exists())
    paths += (copy for copy in store.unpacked.folder.glob("[!.]*") if copy.name not in needed)
    paths += _stale_state(store, [result for record in kept if (result := open_output(store, record))], cutoff)
    if oldest_run is None:  # otherwise a run may be about to resume from these checkpoints
        paths += store.state.glob("work/*")
    return Garbage(old, paths)


def garbage_of(store: Store, outputs: list[StoredOutput]) -> Garbage:
    """These outputs with their checked-out folders, and the files that no other output has."""
    records = {output.record.path: output.record for output in outputs}
    needed = {md5 for record in store.records() if record.path not in records for md5 in _hashes(store, record)}
    unused = {md5 for output in outputs for md5 in output.hashes} - needed
    folders = [store.state / "results" / output.folder_name for output in outputs]
    folders += [*store.state.glob("results/input-*"), store.state / "memo"]
    return Garbage(list(records.values()), [*records, *map(store.path, sorted(unused)), *folders])


def _stale_state(store: Store, kept: list[StoredOutput], cutoff: float) -> list[Path]:
    kept_folders = {result.folder_name for result in kept}
    folders = [path for path in store.state.glob("results/[!.]*") if path.name not in kept_folders]
    entries = [*folders, *store.state.glob("memo/[!.]*"), *store.state.glob("digests/[!.]*")]
    temporary = [*store.root.glob("*/*/*/.*.tmp"), *store.state.glob("results/.*.tmp")]
    temporary += store.unpacked.folder.glob(".*.tmp")
    yesterday = time.time() - DAY  # a younger temporary file may still be in use
    return [
        *(path for path in entries if path.stat().st_mtime < cutoff),
        *(path for path in temporary if (seen := stamp(path)) and seen[-1] / 1e9 < yesterday),
    ]


def _hashes(store: Store, record: Record) -> list[str]:
    return [md5 for tree in record.outputs for md5 in (tree, *_files_in(store, tree))]


def _files_in(store: Store, tree: str) -> list[str]:
    listing = store.listing(tree)
    return list(listing.values()) if listing else []


def _trees_in_lock_file(path: Path) -> set[str]:
    if not path.exists():
        return set()
    stages = (yaml.safe_load(path.read_bytes()) or {}).get("stages", {})
    trees = set()
    for out in (out for stage in stages.values() for out in stage.get("outs", [])):
        if "md5" in out:
            trees.add(out["md5"])
        elif "files" in out:  # after a push to a version-aware remote, DVC lists a folder's files in place of its hash
            trees.add(hash_of({file["relpath"]: file["md5"] for file in out["files"]}))
    return trees
