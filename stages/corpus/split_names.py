"""Which split each of a folder's files belongs to. A word such as `test` counts only where it marks a split."""

import re
from collections import defaultdict
from typing import NamedTuple

from stages.corpus import filenames

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = {"of", "data", "set", "split", "part", "shard", *filenames.FORMATS, *filenames.COMPRESSIONS}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+")
_HAS_SPLIT_WORD = re.compile("train|val|dev|test", re.IGNORECASE)
_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}\b.*")


class _Mark(NamedTuple):
    split: str
    is_bare: bool  # the word is all of a file's or a folder's name, but for numbers and the suffix
    rest: str  # the other words of the path


def by_split(names: list[str]) -> dict[str, list[str]]:
    """Files in order under their splits. One whose name marks no split is training data."""
    marked = _variants(names) or _marked(names)
    splits: dict[str, list[str]] = {}
    for name in sorted(names):
        splits.setdefault(marked.get(name, "train"), []).append(name)
    return splits


def split_of(name: str) -> str | None:
    """The split that a word of the name would stand for."""
    mark = _mark(name)
    return mark.split if mark else None


def looks_marked(name: str) -> bool:
    """Titles have spaces, and `test_` starts the names of many source files."""
    return split_of(name) is not None and " " not in name and not filenames.is_source_code(name)


def _variants(names: list[str]) -> dict[str, str]:
    """Shards such as UltraChat's `train_sft` and `train_gen` keep those names, and are not merged."""
    shards = [_SHARD.fullmatch(name) for name in names]
    prefixes = {shard[1] for shard in shards if shard}
    splits = [SPLITS.get(prefix.partition("_")[0]) for prefix in prefixes]
    if not all(shards) or None in splits or len(set(splits)) == len(splits):
        return {}
    return {shard[0]: shard[1] for shard in shards if shard}


def _marked(names: list[str]) -> dict[str, str]:
    """A word counts where it is bare, where names differ in nothing else, or beside such a mark and a train file."""
    marks = {name: mark for name in names if (mark := _mark(name))}
    if not marks:
        return {}
    siblings = defaultdict(set)
    for name in names:
        if name in marks:
            siblings[marks[name].rest].add(marks[name].split)
        elif not filenames.is_source_code(name):
            siblings[" ".join(_words(name))].add("train")
    marked = {name: mark.split for name, mark in marks.items() if mark.is_bare or len(siblings[mark.rest]) > 1}
    others = {name: mark.split for name, mark in marks.items() if looks_marked(name)}
    has_train = bool(marked) and "train" in (marked | others).values()
    return marked | others if has_train or len(others) == len(names) else marked


def _mark(name: str) -> _Mark | None:
    """That of the file's name or of its nearest folder's. A bare one comes first."""
    if not _HAS_SPLIT_WORD.search(name):
        return None
    parts, marks = [_words(part) for part in name.split("/")], []
    for place, words in reversed(list(enumerate(parts))):
        splits = {SPLITS[word] for word in words if word in SPLITS}
        if len(splits) == 1:
            others = [word for word in words if word not in SPLITS]
            rest = [word for part in (*parts[:place], others, *parts[place + 1 :]) for word in part]
            marks.append(_Mark(splits.pop(), _FILLERS.issuperset(others), " ".join(rest)))
    return max(marks, key=lambda mark: mark.is_bare, default=None)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
