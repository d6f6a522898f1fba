"""The files that a user's path means: one file, a folder or a glob. Each folder is listed once."""

import math
import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from stages.corpus import filenames
from stages.messages import UserError
from stages.util.files import read_json

_MAGIC = re.compile(r"[*?[]|\{.*,")
_NEVER_ENTERED = ("__pycache__", "__MACOSX")


@dataclass(frozen=True)
class Found:
    root: str
    data: list[str]  # names within the root, in order
    left_out: list[str]
    folders: list[str]  # those that were listed; a change to one could alter the answer
    is_dataset_dict: bool = False  # written by `save_to_disk`, with a folder for each split

    def paths(self, names: list[str]) -> list[str]:
        return [os.path.join(self.root, name) for name in names]

    def with_source_code(self) -> list[str]:
        """The data files and the source files. Scripts in a folder of tables or records are left out."""
        has_records = {posixpath.dirname(name) for name in self.data if filenames.has_records(name)}
        code = [name for name in self.left_out if filenames.is_source_code(name)]
        return sorted(self.data + [name for name in code if posixpath.dirname(name) not in has_records])


def find(given: str) -> Found:
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if path.is_file():
        return Found(str(path.parent), [path.name], [], [])
    root, pattern = (path, "**") if path.is_dir() else _root_and_pattern(given)
    names, folders = _walk(str(root), pattern) if root.is_dir() else ([], [])
    matched = names if path.is_dir() else filenames.matching(pattern, names)
    if not matched and not path.is_dir():
        pointer = next((f"{one}.dvc" for one in (path, *path.parents[:-1]) if os.path.isfile(f"{one}.dvc")), None)
        advice = f" `dvc pull {pointer}` fetches it." if pointer else ""
        raise UserError(f"dataset.path={given} matches no file (looked for {path}).{advice}")
    data = [name for name in _saved_rows_only(root, names, matched) if not filenames.is_dvc_file(name)]
    if path.is_dir():
        data = list(filter(filenames.is_data, data))
    elif pattern.endswith("*") and any(map(filenames.has_records, data)):  # `data/*` does not mean the dataset's card
        data = [name for name in data if not filenames.is_about_the_data(name)]
    return Found(str(root), data, sorted(set(matched) - set(data)), folders, "dataset_dict.json" in names)


def _root_and_pattern(given: str) -> tuple[Path, str]:
    """Split a typed path into a folder and a glob. A folder that exists under its literal name is no pattern."""
    parts = list(Path(os.path.normpath(given)).parts)
    root = Path(os.path.expanduser(parts.pop(0)) if given.startswith("~") else "")
    while len(parts) > 1 and (not _MAGIC.search(parts[0]) or (root / parts[0]).is_dir()):
        root /= parts.pop(0)
    return Path(os.path.abspath(root)), "/".join(parts)


def _walk(root: str, pattern: str) -> tuple[list[str], list[str]]:
    """The names of the files as deep as the pattern reaches, and the folders. Hidden ones need a dot in the pattern."""
    depth = math.inf if "**" in pattern else pattern.count("/")
    with_hidden = re.search(r"(^|/)\.", pattern)
    names, folders, pending, seen = [], [], [""], set()
    while pending:
        folder = os.path.join(root, prefix := pending.pop())
        if (real := os.path.realpath(folder)) in seen:  # a link to a folder that was listed already
            continue
        seen.add(real)
        folders.append(folder)
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name, reverse=True):
                if entry.name.startswith(".") and not with_hidden:
                    continue
                if not entry.is_dir():
                    names.append(prefix + entry.name)
                elif prefix.count("/") < depth and entry.name not in _NEVER_ENTERED:
                    pending.append(f"{prefix}{entry.name}/")
    return sorted(names), folders


def _saved_rows_only(root: Path, names: list[str], matched: list[str]) -> list[str]:
    """A `save_to_disk` folder lists its rows' files in state.json. Its other files hold its settings, or caches."""
    rows, everything = {}, set(names)
    for state in (name for name in names if posixpath.basename(name) == "state.json"):
        folder = posixpath.dirname(state)
        if posixpath.join(folder, "dataset_info.json") in everything:
            try:
                rows[folder] = {
                    posixpath.join(folder, file["filename"]) for file in read_json(root / state)["_data_files"]
                }
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{root / state} does not list the dataset's files. Save the dataset again.") from None
            if missing := sorted(rows[folder] - everything):
                raise UserError(f"{root / missing[0]} is missing, though {state} lists it. Copy the whole folder.")
    if not rows:
        return matched
    return [name for name in matched if name in rows.get(posixpath.dirname(name), [name])]
