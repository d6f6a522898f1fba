"""What a file's name says of its format, and which names a glob matches."""

import fnmatch
import os
import re
from collections.abc import Iterable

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
