"""Divides a corpus's files into the groups that are read and cached together."""

import os
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from stages.corpus import filenames

LARGE_BYTES = 16_000_000  # on disk. A smaller corpus is read again in a moment
GROUP_BYTES = 1_000_000  # on average


class Group(NamedTuple):
    files: slice
    contents: list[Any]  # the format and hash of each file
    size: int  # in bytes, or 0 for files of the hub


def is_large(paths: Iterable[str]) -> bool:
    return any(size >= LARGE_BYTES for size in accumulate(map(os.path.getsize, paths)))


def of_local_files(digests: dict[str, str]) -> list[Group]:
    """A large file stands alone. A small one ends its group if its own hash says so, so a new file moves no bound."""
    contents = [[*filenames.kind(path), digest] for path, digest in digests.items()]
    sizes, bounds = list(map(os.path.getsize, digests)), {0, len(digests)}
    for index, (digest, size) in enumerate(zip(digests.values(), sizes, strict=True)):
        if size >= GROUP_BYTES:
            bounds.add(index)
        if int(digest[:8], 16) * GROUP_BYTES < size << 32:
            bounds.add(index + 1)
    each = (slice(start, stop) for start, stop in pairwise(sorted(bounds)))
    return [Group(files, contents[files], sum(sizes[files])) for files in each]


def of_hub_files(files: list[list[str]]) -> list[Group]:
    """Each file alone. Its key holds no commit, so a commit that adds a shard leaves the others cached."""
    return [
        Group(slice(index, index + 1), [[*filenames.kind(name), digest]], 0)
        for index, (name, digest) in enumerate(files)
    ]
