"""Finds the copy of a published corpus in the folder that LMSTAGES_DATA names."""

import os
from pathlib import Path

from stages.corpus import filenames, folders, split_names
from stages.corpus.catalog import Corpus, Split
from stages.messages import UserError


def places(corpus: Corpus, split: Split) -> list[list[str]]:
    """The sets of files in LMSTAGES_DATA that can stand for this split, best first."""
    own_names = [f"{corpus.folder}/{Path(name).name}" for name in split.files]
    files = [[copy] for copy in split.copies if not copy.endswith("/")]
    whole_folders = [[copy] for copy in split.copies if copy.endswith("/")]
    return [place for place in (*files, own_names, *whole_folders) if place]


def find(corpus: Corpus, split_name: str) -> tuple[list[Path], list[str]]:
    """The local copy's files, if there is one, and the paths looked at."""
    if not (data := os.environ.get("LMSTAGES_DATA")):
        return [], []
    root = Path(os.path.abspath(os.path.expanduser(data)))
    if not root.is_dir():
        raise UserError(f"LMSTAGES_DATA is {data}, which is not a folder. Correct it or unset it.")
    watched: list[str] = []
    for place in places(corpus, corpus.splits[split_name]):
        paths = [root / name for name in place]
        watched += map(str, paths)
        if place[0].endswith("/") and paths[0].is_dir():
            found = folders.find(str(paths[0]))
            names = found.data
            if sum(place[0] in split.copies for split in corpus.splits.values()) > 1:  # the splits share the folder
                names = [name for name in names if (split_names.split_of(name) or "train") == split_name]
            elif not names:
                raise filenames.no_data(str(paths[0]), found.left_out)
            return list(map(Path, found.paths(names))), watched + found.folders
        if all(path.is_file() for path in paths):
            return paths, watched
    return [], watched
