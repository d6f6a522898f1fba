"""The files that a user's path means: one file, a folder or a glob."""

import glob
import os
from itertools import takewhile
from pathlib import Path

from stages.corpus import filenames
from stages.messages import UserError, warn


def find(given: str) -> tuple[Path, list[str], list[str]]:
    """A root folder, the data files' names within it, and every path whose change could alter the answer."""
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if path.is_file():
        return path.parent, [path.name], [str(path)]
    parts: tuple[str, ...]
    if path.is_dir():
        root, parts = path, ("**", "*")
    else:
        root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        parts = path.relative_to(root).parts
    found = sorted({name for name in _glob(root, parts) if not (root / name).is_dir()})
    if not found and not path.is_dir():
        raise UserError(f"dataset.path={given} matches no file (looked for {path}).")
    if broken := [name for name in found if not (root / name).is_file()]:
        raise UserError(f"{root / broken[0]} is a broken link or not an ordinary file. Repair or remove it.")

    # A pattern that spells out its suffix, such as *.py, asks for those files whatever they are.
    suffix = Path(parts[-1]).suffix
    spelt_out = suffix != "" and not glob.has_magic(suffix)
    candidates = [name for name in found if not filenames.is_about_the_data(name)]
    data = [name for name in candidates if spelt_out or filenames.is_data(name)]
    if not data:
        raise filenames.no_data(given, found)
    if others := sorted(set(candidates) - set(data)):
        warn(f"{given}: left out {len(others)} of its files, such as {others[0]}, that are not {filenames.NEEDED}.")
    folders = {root / name for depth in range(1, len(parts)) for name in _glob(root, (*parts[:depth], ""))}
    return root, data, [str(item) for item in (root, *sorted(folders), *(root / name for name in data))]


def _glob(root: Path, parts: tuple[str, ...]) -> list[str]:
    return glob.glob(os.path.join(*parts), root_dir=root, recursive=True) if parts else []
