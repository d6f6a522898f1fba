"""What a file's name says: its format, its compression and its split."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from stages.messages import UserError

COMPRESSIONS = ("gz", "bz2", "xz", "zst", "lz4", "zip")
FORMATS = {
    **dict.fromkeys(("txt", "text", "md", "rst", "raw", "tokens", "utf8"), "txt"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    "csv": "csv",
    "tsv": "tsv",
}
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
NEEDED = "txt, JSON, JSON Lines, CSV, TSV or parquet files"
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(config|dataset_infos?|dataset_dict)\.json", re.IGNORECASE)


def kind(name: str) -> tuple[str | None, str | None]:
    """The format and the compression, each None where the name states none that is known."""
    suffixes = ["", *PurePath(name).name.lower().split(".")[1:]]
    compression = suffixes.pop() if suffixes[-1] in COMPRESSIONS else None
    return FORMATS.get(suffixes[-1]), compression


def is_about_the_data(name: str) -> bool:
    """Whether this is a card, a licence or an operating system's leftover, which nobody means as data."""
    path = PurePath(name)
    return bool(_ABOUT_THE_DATA.fullmatch(path.name)) or any(part.startswith((".", "__")) for part in path.parts)


def is_data(name: str) -> bool:
    return kind(name)[0] is not None and not is_about_the_data(name)


def split_of(name: str) -> str | None:
    """The split that the file's name states, else the one that its nearest folder's does."""
    for part in reversed(PurePath(name).parts):
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)
        found = sorted({SPLITS[word] for word in map(str.lower, words) if word in SPLITS})
        if len(found) > 1:
            raise UserError(f"The name of {name} says both {' and '.join(found)}. Rename it, or name one file alone.")
        if found:
            return found[0]
    return None


def by_split(names: Iterable[str]) -> dict[str, list[str]]:
    """Files in order under their splits. One that names no split is training data."""
    splits: dict[str, list[str]] = {}
    for name in sorted(names):
        splits.setdefault(split_of(name) or "train", []).append(name)
    return splits


def no_data(where: str, names: Iterable[str]) -> UserError:
    scripts = [name for name in names if name.endswith(".py")]
    script = f" {scripts[0]} is a loading script, and those are never run." if scripts else ""
    return UserError(f"{where} has no data files.{script} Set dataset=files and dataset.path to {NEEDED}.")
