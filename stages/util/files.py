"""Atomic writes, hashes, JSON, temporary folders, and the places of the package's own files."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from stages.messages import UserError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_HASHED_BLOCK = 1 << 18
_PARALLEL_BLOCK = 1 << 26  # large, since between blocks the thread waits its turn to run Python
PACKAGE = Path(__file__).resolve().parents[1]
# The default project: conf/, dvc.yaml and params.yaml. A wheel has it inside the package, and a checkout beside it.
TEMPLATE = PACKAGE / "project" if (PACKAGE / "project").is_dir() else PACKAGE.parent


def json_bytes(value: Any) -> bytes:
    """JSON with sorted keys, so that equal values give equal files."""
    return (json.dumps(value, indent=1, sort_keys=True) + "\n").encode()


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_cached_json(path: Path) -> Any:
    """The content of a cache file. A missing or damaged one gives None, which the caller treats as a cache miss."""
    try:
        return read_json(path)
    except (OSError, ValueError):
        return None


def digest_of(value: Any) -> str:
    """The SHA-256 of JSON data, computed as DVC computes the keys of its run-cache."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def md5_of(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def hash_file(path: str | Path, algorithm: str = "md5", header: bytes = b"") -> str:
    """The hash of `header` followed by the file."""
    digest, block = _new_hash(algorithm, header), _PARALLEL_BLOCK if algorithm == "blake3" else _HASHED_BLOCK
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        buffer = memoryview(bytearray(min(block, size + 1)))
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def _new_hash(algorithm: str, start: bytes) -> Any:
    """A hash object from hashlib or, for weights, BLAKE3, which uses every core."""
    if algorithm != "blake3":
        return hashlib.new(algorithm, start, usedforsecurity=False)
    from blake3 import blake3

    return blake3(start, max_threads=blake3.AUTO)


def check_is_no_lfs_pointer(path: Path) -> None:
    """Refuse a Git LFS pointer, which a clone without Git LFS has in place of each large file."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in {path.parent}.")


def temporary_name(path: Path) -> Path:
    """A name beside `path` that no other process or host will use."""
    return path.with_name(f".{uuid.uuid4().hex}.tmp")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary path to write to. It is renamed to `path` if the block succeeds, and removed if it fails."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(path)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path | str) -> Iterator[BinaryIO]:
    """An open file that appears at `path` only once it is complete."""
    with atomic_path(Path(path)) as temporary, temporary.open("wb") as file:
        yield file


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


class TemporaryFolder:
    """A folder that is removed with this object, or when Python exits.

    Unlike `tempfile.TemporaryDirectory`, it survives the exit of a forked child, such as a data loader's worker.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="lmstages-"))
        self.remove = weakref.finalize(self, _remove_if_owner, self.path, os.getpid())


@cache
def folder_until_exit() -> TemporaryFolder:
    """One temporary folder for the whole process."""
    return TemporaryFolder()


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
