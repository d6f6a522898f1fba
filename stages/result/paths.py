"""Takes the paths of the author's machine out of a result's labels, before anyone else sees them."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from stages.messages import shell_word

_QUOTE = "'\"'\"'"  # as a shell word holds a single quote
Paths = dict[str, str]  # each path as it was typed, and as it is shared
PATH_KEYS = ("model", "reference", "tokenizer", "eval_dataset.path", "eval_dataset.include_path")


def shared_path(typed: str, project: Path) -> str:
    """The path from the project's folder, or from `~`. A path that shares only the root with them is cut to its end."""
    path = Path(os.path.abspath(os.path.expanduser(typed)))
    if path.is_relative_to(project):
        return path.relative_to(project).as_posix()
    if path.is_relative_to(Path.home()) and not project.is_relative_to(Path.home()):
        return f"~/{path.relative_to(Path.home()).as_posix()}"
    if path.parts[:2] == project.parts[:2]:
        return Path(os.path.relpath(path, project)).as_posix()
    return path.name


def paths_of(fields: dict[str, Any]) -> Paths:
    """A result's paths. An absolute path that an earlier release left in a name or a command is cut to its end."""
    texts = [fields.get(key) or "" for key in ("command", "reference_command")]
    words = [word.partition("=") for text in texts if _is_for_a_shell(text) for word in shlex.split(text)]
    typed = [value for key, _, value in words if key in (*PATH_KEYS, "dataset.path")]
    typed += [path for text in texts for path in re.findall(r"(?:path'?: ?|\w=)'(/[^']+)'", text.replace(_QUOTE, "'"))]
    typed += [fields.get("asked_as", {}).get("name", "")]
    return {path: Path(path).name for path in typed if os.path.isabs(path)} | fields.get("paths", {})


def without_paths(fields: dict[str, Any], paths: Paths) -> dict[str, Any]:
    """A result's fields, or some of them, as they are shared."""
    shared = dict(fields)
    if not paths:
        return shared
    by_name = {os.path.normpath(typed): path for typed, path in paths.items()}
    if "name" in fields:
        shared["name"] = by_name.get(fields["name"], fields["name"])
    if "name" in (changes := fields.get("relabelled", {})):
        shared["relabelled"] = changes | {"name": [by_name.get(name, name) for name in changes["name"]]}
    if "asked_as" in fields:
        shared["asked_as"] = without_paths(fields["asked_as"], paths)
    for key in fields.keys() & {"command", "reference_command"}:
        shared[key] = fields[key] and _in_command(fields[key], paths)
    if "own_notes" in fields:
        shared["own_notes"] = [_in_text(note, paths) for note in fields["own_notes"]]
    return shared


def _is_for_a_shell(command: str) -> bool:
    """Whether it is neither a Python call nor a comment."""
    return command.startswith(("lmstages ", "python -m "))


def _in_command(command: str, paths: Paths) -> str:
    if not _is_for_a_shell(command):
        return _in_text(command, paths)
    words = []
    for key, equals, value in (word.partition("=") for word in shlex.split(command)):
        words.append(key + equals + (paths.get(value, value) if key in PATH_KEYS else _in_text(value, paths)))
    return " ".join(map(shell_word, words))


def _in_text(text: str, paths: Paths) -> str:
    for typed in sorted(filter(os.path.isabs, paths), key=len, reverse=True):
        text = text.replace(typed, paths[typed])
    return text
