"""Finds the local files that a folder of the harness's tasks may read, without running the harness."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from stages.messages import UserError

_PATH_KEYS = ("data_files", "data_dir", "dataset_path", "include")
_QUOTED_FILE = re.compile(r"""["']([^"'\n]+\.\w+)["']""")


def read_by_tasks(folder: Path) -> tuple[list[str], list[str]]:
    """The files in the folder and all that they name, and the paths whose change could alter that list."""
    files: dict[str, None] = {}
    looked_at, visited, pending = dict[str, None](), set[str](), [str(folder)]
    while pending:
        looked_at[path := pending.pop()] = None
        if os.path.isfile(path) and path not in files:
            files[path] = None
            for pattern in _named_in(Path(path)):
                looked_at |= dict.fromkeys(_folders_searched(pattern))
                pending += [pattern, *sorted(glob.glob(pattern, recursive=True))]
        elif os.path.isdir(path) and (real := os.path.realpath(path)) not in visited:  # links may form a loop
            visited.add(real)
            names = (name for name in sorted(os.listdir(path)) if name[0] != "." and name != "__pycache__")
            pending += (os.path.join(path, name) for name in names)
    return list(files), list(looked_at)


def _named_in(path: Path) -> list[str]:
    """The paths that a task's YAML or code names, from the working directory and from the file's own folder."""
    if path.suffix == ".py":
        names = _QUOTED_FILE.findall(path.read_text("utf-8", "replace"))
    elif path.suffix in (".yaml", ".yml") or path.name.endswith("_yaml"):
        try:
            names = list(_paths_in(yaml.compose(path.read_bytes()), is_path=False))
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {error}") from None
    else:
        return []
    starts = (os.getcwd(), path.parent)
    return [os.path.normpath(os.path.join(start, os.path.expanduser(name))) for name in names for start in starts]


def _paths_in(node: yaml.Node | None, *, is_path: bool) -> Iterator[str]:
    if isinstance(node, yaml.MappingNode):
        folders = [value.value for key, value in node.value if key.value in ("dataset_path", "data_dir")]
        for key, value in node.value:
            for name in _paths_in(value, is_path=is_path or key.value in _PATH_KEYS):
                yield from (name, *(os.path.join(one, name) for one in folders if isinstance(one, str)))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _paths_in(item, is_path=is_path)
    elif node and node.tag == "!function":
        yield node.value.rpartition(".")[0].replace(".", "/") + ".py"
    elif node and is_path and node.value and node.tag.endswith(":str"):
        yield node.value


def _folders_searched(pattern: str) -> list[str]:
    """The folders in which a new file could match a glob."""
    found: list[str] = []
    while glob.has_magic(pattern):
        pattern = os.path.dirname(pattern)
        found += glob.glob(pattern + os.sep, recursive=True)
    return found
