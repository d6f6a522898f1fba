"""Finds the files of a dataset's split and gives them a cache key. It hashes local files, but parses none."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stages.corpus import filenames, folders, hub, pydocs
from stages.corpus.catalog import CORPORA, HUB_NAMES, TEXT8_PARTS, Corpus, Split
from stages.external import Pins
from stages.messages import UserError

SOURCES = ("pydocs", *CORPORA, "files", "hub")
MAY_HOLD_CONVERSATIONS = ("files", "hub", *(name for name in CORPORA if CORPORA[name].text_field == "messages"))


@dataclass(frozen=True, kw_only=True)
class SplitQuery:
    source: str
    split: str  # a split's name, "eval" for the best one to evaluate on, or "train-rest" for train less validation
    path: str | None = None
    id: str | None = None
    subset: str | None = None
    revision: str | None = None
    text_field: str | None = None
    lines: bool = False  # each line of a txt file is a row
    validation_share: float = 0.0005
    split_seed: int = 0


@dataclass(frozen=True)
class Located:
    key: dict[str, Any]  # everything that decides the rows, and nothing about this machine
    local: dict[str, Any]  # what this machine needs to read them
    watched: list[str]  # the files and folders that were looked at, missing ones too
    shared: bool = False  # the rows that are evaluated are also rows of the train split
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each local file that is read
    commit: str | None = None  # of a hub dataset that was looked up


@dataclass(frozen=True)
class _Source:
    splits: list[str]
    locate: Callable[[str], Located]
    one_file: bool = False  # which then serves both roles


def splits(query: SplitQuery, pins: Pins) -> list[str]:
    """Which of train, validation and test exist without carving one out."""
    found = _source(query, pins).splits
    return [split for split in ("train", "validation", "test") if split in found]


def locate(query: SplitQuery, pins: Pins) -> Located:
    source, split = _source(query, pins), query.split
    if split == "eval":
        fallback = "train" if source.one_file else "validation"
        split = next((name for name in ("test", "validation") if name in source.splits), fallback)
    if split in ("validation", "train-rest") and "validation" not in source.splits and "train" in source.splits:
        train = source.locate("train")
        carve = {"keep": split, "share": query.validation_share, "seed": query.split_seed}
        return replace(train, key={**train.key, "carve": carve})
    if split == "train-rest" or (split == "test" and source.one_file):
        split = "train"
    if split not in source.splits:
        name = {"files": query.path, "hub": query.id}.get(query.source, query.source)
        raise UserError(
            f"{name} has no {split} split, only {', '.join(source.splits)}. Set dataset.split or "
            "dataset.eval_split to one of those, or choose another dataset for this role."
        )
    return replace(source.locate(split), shared=source.one_file)


def _source(query: SplitQuery, pins: Pins) -> _Source:
    if query.source == "files":
        return _files(query, pins)
    if query.source == "hub":
        return _hub(query, pins)
    if query.source == "pydocs":
        path = pydocs.path()
        digest = pins.digest(Path(path))
        return _Source(["train", "test"], lambda split: Located({"pydocs": split, "sha256": digest}, {}, [path]))
    return _published(query.source, pins)


def _files(query: SplitQuery, pins: Pins) -> _Source:
    root, found, watched = folders.find(str(query.path))
    files = filenames.by_split(found) if len(found) > 1 else {"train": found}

    def locate(split: str) -> Located:
        digests = _digests([root / name for name in files[split]], pins)
        key = {"contents": _contents(digests), **_reading(query)}
        return Located(key, {"paths": list(digests)}, watched, files=digests)

    return _Source(list(files), locate, one_file=len(found) == 1)


def _hub(query: SplitQuery, pins: Pins) -> _Source:
    repo, subset, revision = hub.full_id(str(query.id)), query.subset, query.revision
    watched = []
    known = HUB_NAMES.get((repo, subset))
    if known and revision is None and query.text_field in (None, "text", "sentence"):
        corpus = CORPORA[known]
        places = [_find_copy(corpus, split) for split in corpus.splits]
        watched = [path for _, seen in places for path in seen]
        if any(paths for paths, _ in places):
            return _published(known, pins)
    found = pins.ask_hub(f"dataset {repo} {subset} {revision}", lambda: hub.look_up(repo, subset, revision))

    def locate(split: str) -> Located:
        origin = {"repo": repo, "revision": found["commit"]}
        key = {"origin": origin, "files": found["splits"][split], **_reading(query)}
        return Located(key, {}, watched, commit=found["commit"])

    files = [name for split in found["splits"].values() for name, _ in split]
    return _Source(list(found["splits"]), locate, one_file=len(files) == 1 and not filenames.split_of(files[0]))


def _published(name: str, pins: Pins) -> _Source:
    corpus = CORPORA[name]

    def locate(split_name: str) -> Located:
        split = corpus.splits[split_name]
        paths, watched = _find_copy(corpus, split_name)
        files = _digests(paths, pins)
        key: dict[str, Any] = {"text_field": corpus.text_field, "lines": corpus.lines}
        if name == "text8":
            key["percent"] = list(TEXT8_PARTS[split_name])
        is_published_file = list(files.values()) in (list(split.files.values()), [split.text_sha256])
        if paths and not is_published_file:
            published = {"name": f"{name} {split_name}", "rows": split.rows, "sha256": split.text_sha256}
            key |= {"contents": _contents(files), "published": published}
        else:
            key |= {"origin": corpus.origin, "files": list(map(list, split.files.items()))}
            key |= {"pattern": split.pattern, "caveat": corpus.caveat}
        local = {"paths": list(map(str, paths)), "copy": _places(corpus, split)[0]}
        return Located(key, local, watched, files=files)

    return _Source(list(corpus.splits), locate)


def _places(corpus: Corpus, split: Split) -> list[list[str]]:
    """The sets of files in LMSTAGES_DATA that can stand for this split, best first."""
    own_names = [f"{corpus.folder}/{Path(name).name}" for name in split.files]
    files = [[copy] for copy in split.copies if not copy.endswith("/")]
    whole_folders = [[copy] for copy in split.copies if copy.endswith("/")]
    return [place for place in (*files, own_names, *whole_folders) if place]


def _find_copy(corpus: Corpus, split_name: str) -> tuple[list[Path], list[str]]:
    """The local copy's files, if there is one, and the paths looked at."""
    if not (data := os.environ.get("LMSTAGES_DATA")):
        return [], []
    root = Path(os.path.abspath(os.path.expanduser(data)))
    if not root.is_dir():
        raise UserError(f"LMSTAGES_DATA is {data}, which is not a folder. Correct it or unset it.")
    watched: list[str] = []
    for place in _places(corpus, corpus.splits[split_name]):
        paths = [root / name for name in place]
        watched += map(str, paths)
        if place[0].endswith("/") and paths[0].is_dir():
            folder, found, inside = folders.find(str(paths[0]))
            if sum(place[0] in split.copies for split in corpus.splits.values()) > 1:  # the splits share the folder
                found = filenames.by_split(found).get(split_name, [])
            return [folder / name for name in found], watched + inside
        if all(path.is_file() for path in paths):
            return paths, watched
    return [], watched


def _contents(digests: dict[str, str]) -> list[list[str | None]]:
    """Each file's format, compression and hash. The rest of its name decides nothing."""
    return [[*filenames.kind(path), digest] for path, digest in digests.items()]


def _digests(paths: list[Path], pins: Pins) -> dict[str, str]:
    try:
        return {str(path): pins.digest(path) for path in paths}
    except PermissionError as error:
        raise UserError(f"{error.filename} cannot be read: check its permissions.") from None


def _reading(query: SplitQuery) -> dict[str, Any]:
    return {"text_field": query.text_field, "lines": "plain" if query.lines else None}
