"""Unpacked copies of the cache's compressed files, from which a draw reads single rows.

The cache and the remote hold a shard compressed, which is less than half as much to hash and to send. A copy lies only
in the home, and is unpacked again if it is missing or its stamp has changed.
"""

from pathlib import Path

from stages.corpus import filenames
from stages.corpus.readers import opening
from stages.messages import progress
from stages.store.digests import Digests
from stages.util.files import atomic_file

_NOTE = "unpacked"  # takes an algorithm's place among the digests, which then say what a copy was unpacked from


class UnpackedCopies:
    def __init__(self, folder: Path, digests: Digests) -> None:
        self.folder, self._digests = folder, digests

    def of(self, path: Path) -> Path:
        """The unpacked copy of a file, or the file itself if it is not compressed."""
        if filenames.kind(path.name)[1] is None:
            return path
        copy = self.folder / self._digests.of(path)
        if not self._digests.is_cached(copy, _NOTE):
            with atomic_file(copy) as file, progress("Unpacking", None, "B") as bar:
                for block in opening.blocks(path):
                    bar.update(file.write(block))
            self._digests.remember(copy, copy.name, _NOTE)
        return copy

    def add(self, unpacked: Path, md5: str) -> None:
        """Move in a file that was unpacked from the file with this hash."""
        self.folder.mkdir(exist_ok=True)
        self._digests.remember(unpacked.replace(self.folder / md5), md5, _NOTE)

    def distrust_all(self) -> None:
        """Have each copy unpacked again at its next use. A draw in progress can go on reading its copy."""
        for note in self._digests.folder.glob(f"{_NOTE}-*"):
            note.unlink(missing_ok=True)
