"""Divides a corpus's files into the groups that are read and cached together."""

import os
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple
from zlib import crc32

from stages.corpus import filenames

LARGE_BYTES = 16_000_000  # on disk. A smaller corpus is read again in a moment
GROUP_BYTES = 1_000_000  # at most, unless the group is one file


class Group(NamedTuple):
    files: slice
    contents: list[Any]  # the format and hash of each file
    size: int  # in bytes, or 0 for files of the hub


def is_large(paths: Iterable[str]) -> bool:
    return any(size >= LARGE_BYTES for size in accumulate(map(os.path.getsize, paths)))


def of_local_files(digests: dict[str, str]) -> list[Group]:
    """Split the files after the one with the lowest hash, and each side again, until each is small or is one file.

    Those bounds depend on the files and not on their number, so a new file moves only the bounds beside it.
    """
    contents = [[*filenames.kind(path), digest] for path, digest in digests.items()]
    starts = list(accumulate(map(os.path.getsize, digests), initial=0))
    hashes = [crc32(os.fsencode(os.path.basename(path) + digest)) for path, digest in digests.items()]
    groups, pending = [], [(0, len(digests))]
    while pending:
        start, stop = pending.pop()
        if (size := starts[stop] - starts[start]) <= GROUP_BYTES or stop - start == 1:
            groups.append(Group(slice(start, stop), contents[start:stop], size))
        else:
            middle = hashes.index(min(hashes[start : stop - 1]), start) + 1
            pending += [(middle, stop), (start, middle)]
    return groups


def of_hub_files(files: list[list[str]]) -> list[Group]:
    """Each file alone. Its key holds no commit, so a commit that adds a shard leaves the others cached."""
    return [
        Group(slice(index, index + 1), [[*filenames.kind(name), digest]], 0)
        for index, (name, digest) in enumerate(files)
    ]
