"""DVC's cache and run-cache, read and written in place. All that lmstages knows of their format is here.

`files/md5/` holds each file under its MD5, and each folder as a `.dir` file that lists them, which DVC calls a tree.
`runs/` holds a record of each stage run under a hash of its command, its inputs' hashes and its output's path.
Every write is atomic, and nothing is used before it is checked against its hash.

DVC has no public call for its run-cache. Its private calls need the working directory, a SQLite state and a lock judged
by process id, and importing DVC sets up logging. So this module relies on DVC 3's format. The version is bounded, and
`tests/cli/test_dvc.py` tests reuse both ways with the real `dvc`.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from typing_extensions import Self

from stages.messages import warn
from stages.store.digests import Digests
from stages.store.home import Home, is_writable
from stages.store.unpacked import UnpackedCopies
from stages.util.files import atomic_path, digest_of, folder_until_exit, md5_of, read_cached_json

Listing = dict[str, str]  # a folder's files: relative path -> MD5
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def tree_of(listing: Listing) -> bytes:
    entries = [{"md5": md5, "relpath": name} for name, md5 in sorted(listing.items())]
    return json.dumps(entries).encode()


def files_under(listing: Listing, path: str) -> Listing:
    """The part of a listing that is the file or subfolder at `path`. An empty path means all of it."""
    return {name: md5 for name, md5 in listing.items() if not path or f"{name}/".startswith(f"{path}/")}


def hash_of(listing: Listing, path: str = "") -> str:
    """DVC's hash of the folder, or of the file or subfolder at `path` in it."""
    if path in listing:
        return listing[path]
    inside = {name.removeprefix(f"{path}/"): md5 for name, md5 in files_under(listing, path).items()}
    return f"{md5_of(tree_of(inside))}.dir"


def run_key(command: str, inputs: dict[str, str], output: str) -> str:
    return digest_of({"cmd": command, "deps": _entries(inputs), "outs": [output]})


def is_hash(text: str) -> bool:
    digits = text.removesuffix(".dir")
    return len(digits) == 32 and not digits.strip("0123456789abcdef")


@dataclass(frozen=True)
class Record:
    """An entry of the run-cache."""

    path: Path
    content: dict[str, Any]
    last_use: float

    @property
    def command(self) -> str:
        return str(self.content["cmd"])

    @property
    def outputs(self) -> list[str]:
        return [out.get("md5", "") for out in self.content.get("outs", [])]

    def touch(self) -> None:
        """Mark the record as used now."""
        with suppress(OSError):
            os.utime(self.path)


class Store:
    """A DVC cache in `root`, and the `state` folder in which its results are checked out."""

    def __init__(self, root: Path, state: Path, shared: bool = False) -> None:
        self.root, self.state, self.shared = root, state, shared
        self.digests = Digests(state / "digests")
        self.unpacked = UnpackedCopies(state / "unpacked", self.digests)

    @classmethod
    def of(cls, home: Home) -> Self:
        home.create()
        root, shared = home.cache()
        return cls(root, home.state, shared)

    @classmethod
    def private(cls, folder: Path) -> Self:
        """A store that no DVC setting can redirect to a shared cache."""
        return cls(folder / "cache", folder)

    @cached_property
    def is_writable(self) -> bool:
        return is_writable(self.root) and is_writable(self.state)

    def path(self, md5: str) -> Path:
        return self.root / "files/md5" / md5[:2] / md5[2:]

    def runs(self, key: str) -> Path:
        return self.root / "runs" / key[:2] / key

    def has(self, md5: str) -> bool:
        """Whether the object is there and intact. A damaged one is removed, so that it can be made or pulled again."""
        path = self.path(md5)
        if not path.is_file():
            return False
        if self.digests.matches(path, md5.removesuffix(".dir")):
            return True
        warn(f"The cache file {path} was damaged, and will be made again.")
        with suppress(OSError):
            path.unlink()
        return False

    def has_all(self, hashes: list[str]) -> bool:
        present = [self.has(md5) for md5 in hashes]  # all are checked, so that every damaged one is removed
        return all(present)

    def listing(self, tree: str) -> Listing | None:
        """The files of a stored folder. None if it is missing, or names a path outside itself."""
        if not (is_hash(tree) and self.has(tree)):
            return None
        try:
            listing = {entry["relpath"]: entry["md5"] for entry in read_cached_json(self.path(tree))}
            safe = all(is_hash(md5) and not {"", ".."} & set(name.split("/")) for name, md5 in listing.items())
        except (TypeError, KeyError, AttributeError):
            return None
        return listing if safe else None

    def add(self, folder: Path, listing: Listing, *, copy: bool = False) -> None:
        for name, md5 in listing.items():
            if not self.has(md5):
                with self.writing(self.path(md5)) as temporary:
                    self.digests.link(folder / name, temporary, copy=copy)
                self.digests.remember(self.path(md5), md5)
        if not self.has(tree := hash_of(listing)):
            with self.writing(self.path(tree)) as temporary:
                temporary.write_bytes(tree_of(listing))

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """An atomic write into the cache. Objects become read-only, and records stay writable for `touch`."""
        self.make_folder(path.parent)
        with atomic_path(path) as temporary:
            yield temporary
            if path.is_relative_to(self.root / "files"):
                temporary.chmod(0o444)
            else:
                temporary.chmod(0o664 if self.shared else 0o644)

    def records(self, key: str | None = None) -> list[Record]:
        """The readable records under one key, or all, the last used first."""
        paths = self.runs(key).glob("[!.]*") if key else self.root.glob("runs/*/*/[!.]*")
        found = []
        for path in paths:
            with suppress(OSError, ValueError, yaml.YAMLError, AttributeError, TypeError):
                content = yaml.load(path.read_bytes(), _LOADER)
                if _record_name(content) == path.name:
                    found.append(Record(path, content, path.stat().st_mtime))
        return sorted(found, key=lambda record: -record.last_use)

    def record_run(self, command: str, inputs: dict[str, str], output: str, listing: Listing) -> Record:
        content = {"cmd": command, "deps": _entries(inputs), "outs": _entries({output: hash_of(listing)})}
        return self.write_record(run_key(command, inputs, output), content)

    def write_record(self, key: str, content: dict[str, Any]) -> Record:
        path = self.runs(key) / _record_name(content)
        with self.writing(path) as temporary:
            temporary.write_bytes(yaml.safe_dump(content).encode())
        return Record(path, content, path.stat().st_mtime)

    def make_folder(self, folder: Path) -> None:
        """Make a folder and its parents. In a shared cache, each new folder is made group-writable."""
        if not folder.is_dir():
            self.make_folder(folder.parent)
            with suppress(FileExistsError):
                folder.mkdir()
                if self.shared:
                    folder.chmod(0o2775)


def open_stores(home: Home) -> list[Store]:
    """The stores to look in. New results go to the last, which for a read-only home is in the user's cache folder."""
    store = Store.of(home)
    if store.is_writable:
        return [store]
    from platformdirs import user_cache_path

    folder = user_cache_path("lmstages") if is_writable(user_cache_path("lmstages")) else folder_until_exit().path
    return [store, Store.private(folder / "read-only" / digest_of(str(home.root))[:16])]


def _entries(hashes: dict[str, str]) -> list[dict[str, str]]:
    return [{"path": path, "hash": "md5", "md5": md5} for path, md5 in sorted(hashes.items())]


def _record_name(content: dict[str, Any]) -> str:
    """A record is named by the hash of its content without sizes, which shows whether it was altered."""
    hashed = content.copy()
    for side in hashed.keys() & {"deps", "outs"}:
        hashed[side] = [{key: entry[key] for key in entry if key not in ("size", "nfiles")} for entry in content[side]]
    return digest_of(hashed)
