"""Any hub dataset as plain data files: which files make each split of a subset. No dataset script is ever run."""

import posixpath
import re
from collections import Counter
from typing import Any

from stages.corpus import fetch, filenames
from stages.messages import UserError

ADVICE = "With the data files on this machine, use dataset=files dataset.path=FOLDER."

# Ids from before the hub required an owner.
_OWNERS = {
    "wikitext": "Salesforce",
    "lambada": "cimec",
    "c4": "allenai",
    "ptb_text_only": "ptb-text-only",
    "openwebtext": "Skylion007",
}


def full_id(name: str) -> str:
    if name in _OWNERS:
        return f"{_OWNERS[name]}/{name}"
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        raise UserError(f"dataset.id is {name!r}, but a hub dataset's id is OWNER/NAME, such as Salesforce/wikitext.")
    return name


def look_up(repo: str, subset: str | None, revision: str | None) -> dict[str, Any]:
    """The commit, and for each split its files in order, as [name, hash]."""
    commit, hashes, configs = fetch.list_repo(repo, revision, ADVICE)
    data = sorted(filter(filenames.is_data, hashes))
    if not data:
        raise filenames.no_data(f"The dataset {repo}", hashes)
    if configs:
        config = _choose(repo, configs, subset)
    elif subset in (None, "default"):
        config = {}
    else:
        config = _choose(repo, [{"config_name": name, "data_dir": name} for name in _top_folders(data)], subset)
    splits = {split: files for split, files in _splits(config, data).items() if files}
    if not splits:
        raise filenames.no_data(f"The subset {config['config_name']} of {repo}", hashes)
    return {"commit": commit, "splits": {split: [[name, hashes[name]] for name in splits[split]] for split in splits}}


def matching(pattern: str, files: list[str]) -> list[str]:
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = re.findall(r"\*\*/?|\[[^]]+]|.", posixpath.normpath(pattern))
    regex = "".join(wildcards.get(piece, piece if len(piece) > 1 else re.escape(piece)) for piece in pieces)
    return [name for name in files if re.fullmatch(regex, name)]


def _top_folders(files: list[str]) -> list[str]:
    return sorted({name.partition("/")[0] for name in files if "/" in name})


def _choose(repo: str, configs: list[dict[str, Any]], subset: str | None) -> dict[str, Any]:
    by_name = {str(config["config_name"]): config for config in configs}
    defaults = [name for name, config in by_name.items() if config.get("default") or name == "default"]
    name = subset
    if not subset and defaults:
        name = defaults[0]
    elif not subset and len(by_name) == 1:
        name = next(iter(by_name))
    if name not in by_name:
        problem = f"has no subset {subset!r}" if subset else "has several subsets"
        raise UserError(f"{repo} {problem}. Set dataset.subset to one of: {', '.join(by_name) or 'null'}.")
    return by_name[name]


def _splits(config: dict[str, Any], files: list[str]) -> dict[str, list[str]]:
    folder = config.get("data_dir", "")
    if not config.get("data_files"):
        inside = matching(posixpath.join(folder, "**"), files)
        # As in `datasets`: files of the commonest format, and only those that name a split if any does.
        formats = Counter(filenames.kind(name)[0] for name in inside)
        commonest = max(formats, key=lambda form: (formats[form], form == "parquet", form == "json"), default=None)
        inside = [name for name in inside if filenames.kind(name)[0] == commonest]
        with_split = [name for name in inside if filenames.split_of(name)]
        return filenames.by_split(with_split if with_split else inside)
    splits: dict[str, list[str]] = {}
    for entry in _listed(config["data_files"]):
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for pattern in _listed(patterns):
            splits.setdefault(split, []).extend(matching(posixpath.join(folder, pattern), files))
    for word, split in filenames.SPLITS.items():
        if word in splits and split not in splits:
            splits[split] = splits[word]
    return splits


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
