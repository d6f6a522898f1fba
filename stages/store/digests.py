"""File hashes, cached for as long as a file's stamp (its inode, size and times) is unchanged.

Making or removing a hard link sets a file's change time, and DVC does that to every file of an output that it remakes.
So a segment's hash is cached without that time, as DVC's own hashes are. Otherwise each new file would have the whole
corpus hashed again.
"""

import json
import os
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

from stages.util.files import hash_file, read_cached_json, write_atomically

Stamp = list[int] | None  # None for a missing file
SMALL_BYTES = 1 << 14  # such a file is hashed in less time than its cached hash is read


def stamp(path: str | Path) -> Stamp:
    """Changes whenever the file does, or the names in a folder. No tool can set the change time back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    size = 0 if stat.S_ISDIR(status.st_mode) else status.st_size
    return [status.st_ino, size, status.st_mtime_ns, status.st_ctime_ns]


def is_settled(seen: Stamp) -> bool:
    """Whether the clock has moved on since the last write, so that another write would change the stamp."""
    if seen is None:
        return True
    changed_at = seen[-1]
    tick = 2e9 if changed_at % 10**9 == 0 else 2e7  # some file systems count whole seconds
    return abs(time.time_ns() - changed_at) > tick


def _is_small(seen: Stamp) -> bool:
    return seen is not None and seen[1] < SMALL_BYTES


class Digests:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._segments: dict[tuple[int, ...], str] = {}  # the hashes that were read from `folder`

    def of(self, path: str | Path, algorithm: str = "md5", *, finished: bool = False) -> str:
        """Pass `finished` for a file that nothing is still writing to, so that even a new file's hash is cached."""
        seen = stamp(path)
        if _is_small(seen):
            return hash_file(path, algorithm)
        if digest := (algorithm == "md5" and self._of_segment(seen)) or read_cached_json(self._entry(seen, algorithm)):
            return digest
        settled = finished or is_settled(seen)
        digest = hash_file(path, algorithm)
        if settled and stamp(path) == seen:
            self.remember(path, digest, algorithm)
        return digest

    def is_cached(self, path: str | Path, algorithm: str) -> bool:
        return self._entry(stamp(path), algorithm).exists()

    def matches(self, path: str | Path, digest: str, algorithm: str = "md5") -> bool:
        return os.path.isfile(path) and self.of(path, algorithm) == digest

    def remember(self, path: str | Path, digest: str, algorithm: str = "md5") -> None:
        """Cache a file's known hash.

        Call this after a link or a rename, which changes the stamp but not the content.
        """
        with suppress(OSError):  # in a read-only home the file is simply hashed again
            if not _is_small(seen := stamp(path)) and self._of_segment(seen) != digest:
                write_atomically(self._entry(seen, algorithm), json.dumps(digest).encode())

    def remember_segment(self, path: Path, md5: str) -> None:
        with suppress(OSError):
            if (seen := stamp(path)) and not _is_small(seen) and self._of_segment(seen) != md5:
                write_atomically(self._entry(seen[:-1], "segment"), json.dumps(md5).encode())

    def link(self, source: Path, target: Path, *, copy: bool = False) -> None:
        """Make `target`, which must not exist, a hard link to `source`, or a copy where that cannot be done."""
        md5 = self.of(source, finished=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        if not copy:
            with suppress(OSError):  # another file system, or another user's file
                os.link(source, target)
        if not target.exists():
            shutil.copyfile(source, target)
        self.remember(target, md5)

    def _of_segment(self, seen: Stamp) -> str | None:
        if seen is None:
            return None
        key = tuple(seen[:-1])
        if key not in self._segments and (md5 := read_cached_json(self._entry(seen[:-1], "segment"))):
            self._segments[key] = md5
        return self._segments.get(key)

    def _entry(self, seen: Stamp, algorithm: str) -> Path:
        return self.folder / "-".join([algorithm, *map(str, seen if seen else [])])
