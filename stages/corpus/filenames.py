"""What a file's name says of its format and its split, and which names a glob matches."""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from stages.messages import UserError

COMPRESSIONS = {name: name for name in ("gz", "bz2", "xz", "zst", "lz4", "zip")} | {"gzip": "gz", "zstd": "zst"}
FORMATS = {
    **dict.fromkeys(("txt", "text", "md", "rst", "raw", "tokens", "utf8"), "txt"),
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    **dict.fromkeys(("tar", "tgz"), "tar"),
    "csv": "csv",
    "tsv": "tsv",
}
NEEDED = "txt, JSON, JSON Lines, CSV, TSV, parquet or Arrow files"
_SOURCE_CODE = re.compile(
    r".*\.(pyi?|c|cc|cpp|cu|h|hpp|cs|go|rs|java|kt|scala|swift|jsx?|tsx?|rb|php|pl|lua|r|jl|hs|ml|sh|sql|html|css|tex)",
    re.IGNORECASE,
)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(config|dataset_infos?|dataset_dict)\.json", re.IGNORECASE)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = {"of", "data", "set", "split", "part", "shard", *FORMATS, *COMPRESSIONS}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+")
_HAS_SPLIT_WORD = re.compile("train|val|dev|test", re.IGNORECASE)
_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}\b.*")


def kind(name: str) -> tuple[str | None, str | None]:
    """The format and the compression, each None where the name states none that is known."""
    suffixes = ["", *os.path.basename(name).lower().split(".")[1:]]
    compression = COMPRESSIONS[suffixes.pop()] if suffixes[-1] in COMPRESSIONS else None
    return FORMATS.get(suffixes[-1]), compression


def is_about_the_data(name: str) -> bool:
    """Whether this is a card, a licence or an operating system's leftover, which nobody means as data."""
    *folders, file = name.split("/")
    is_hidden = file.startswith(".") or any(folder.startswith((".", "__")) for folder in folders)
    return is_hidden or bool(_ABOUT_THE_DATA.fullmatch(file))


def is_dvc_file(name: str) -> bool:
    return name.endswith(".dvc") or os.path.basename(name) in ("dvc.yaml", "dvc.lock")


def is_data(name: str) -> bool:
    return kind(name)[0] not in (None, "tar") and not is_about_the_data(name)


def has_records(name: str) -> bool:
    return is_data(name) and kind(name)[0] != "txt"


def is_source_code(name: str) -> bool:
    return bool(_SOURCE_CODE.fullmatch(name))


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a glob matches. `**` crosses folders, and `{a,b}` is either."""
    return list(filter(re.compile(_as_regex(pattern), re.DOTALL).fullmatch, names))


def _as_regex(pattern: str) -> str:
    pieces = []
    for piece in re.findall(r"\*\*/?|\[!?[^]]+]|\{[^{}]*,[^{}]*}|.", pattern, re.DOTALL):
        if piece in _WILDCARDS:
            pieces.append(_WILDCARDS[piece])
        elif len(piece) == 1:
            pieces.append(re.escape(piece))
        elif piece.startswith("{"):
            pieces.append(f"(?:{'|'.join(map(_as_regex, piece[1:-1].split(',')))})")
        else:
            pieces.append(fnmatch.translate(piece).removesuffix(r"\Z").removesuffix(r"\z"))
    return "".join(pieces)


def no_data(where: str, names: Iterable[str]) -> UserError:
    causes = {(".py",): "is a loading script, and those are never run", (".tar", ".tar.gz", ".tgz"): "is a tar archive"}
    causes |= {(".dvc",): "is DVC's pointer: `dvc pull` fetches its data", (".xlsx", ".xls"): "must be saved as CSV"}
    found = [f" {name} {cause}." for name in names for suffix, cause in causes.items() if name.endswith(suffix)]
    return UserError(f"{where} has no data files.{''.join(found[:1])} Set dataset=files and dataset.path to {NEEDED}.")


class _Mark(NamedTuple):
    split: str
    is_bare: bool  # the word is all of a file's or a folder's name, but for numbers and the suffix
    rest: str  # the other words of the path


def by_split(names: list[str]) -> dict[str, list[str]]:
    """Group file names by split. A file whose name marks no split is training data."""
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
    """Whether the name seems to mark a split.

    A title with spaces does not, and nor does a source file like test_x.py.
    """
    return split_of(name) is not None and " " not in name and not is_source_code(name)


def _variants(names: list[str]) -> dict[str, str]:
    """The split of each shard, if several splits share a word, as UltraChat's `train_sft` and `train_gen` do."""
    shards = [_SHARD.fullmatch(name) for name in names]
    prefixes = {shard[1] for shard in shards if shard}
    splits = [SPLITS.get(prefix.partition("_")[0]) for prefix in prefixes]
    if not all(shards) or None in splits or len(set(splits)) == len(splits):
        return {}
    return {shard[0]: shard[1] for shard in shards if shard}


def _marked(names: list[str]) -> dict[str, str]:
    """The split of each file whose name marks one.

    A word such as `test` is a marker if it is the whole name, or if names differ in nothing else. Beside such a marker
    and a train file, or if every file has one, a word inside a longer name counts too.
    """
    marks = {name: mark for name in names if (mark := _mark(name))}
    if not marks:
        return {}
    siblings = defaultdict(set)
    for name in names:
        if name in marks:
            siblings[marks[name].rest].add(marks[name].split)
        elif not is_source_code(name):
            siblings[" ".join(_words(name))].add("train")
    marked = {name: mark.split for name, mark in marks.items() if mark.is_bare or len(siblings[mark.rest]) > 1}
    others = {name: mark.split for name, mark in marks.items() if looks_marked(name)}
    has_train = bool(marked) and "train" in (marked | others).values()
    return marked | others if has_train or len(others) == len(names) else marked


def _mark(name: str) -> _Mark | None:
    """The split marker in the file's name, or else in the nearest folder's name. A marker that is a whole name wins."""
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
