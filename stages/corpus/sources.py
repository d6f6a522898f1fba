"""Finds the files of a dataset's split and gives them a cache key. It hashes local files, but parses none."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stages.corpus import catalog, filenames, folders, groups, hub, task_files
from stages.corpus.catalog import CORPORA, HUB_NAMES, TEXT8_PARTS, Corpus, Split
from stages.messages import UserError
from stages.util.external import Pins
from stages.util.files import digest_of
from stages.util.libraries import library_version
from stages.util.worker import Process

SOURCES = ("pydocs", "prompts", *CORPORA, "files", "hub", "task")
ALL = "all"  # as a split: every row
OWN_DATA = ("files", "hub")
PROMPTS = Path(__file__).with_name("prompts-v1")  # a version never changes
_MAX_LISTED = 100  # files in a cache key. Beyond that it holds one digest of them all
MAY_HOLD_CONVERSATIONS = (*OWN_DATA, "prompts", *(name for name in CORPORA if CORPORA[name].text_field == "messages"))


@dataclass(frozen=True, kw_only=True)
class SplitQuery:
    source: str
    split: str  # a name, "eval" for the best to evaluate on, "train-rest" for train less validation, or "all"
    path: str | None = None
    id: str | None = None
    subset: str | None = None
    revision: str | None = None
    text_field: str | None = None
    lines: bool = False  # each line of a txt file is a row
    validation_share: float = 0.0005
    split_seed: int = 0
    split_by_content: bool | None = None  # None is true for a corpus that is cached by file
    splits_from_names: bool = True
    domain: str | None = None
    task: str | None = None
    shots: int | None = None
    include_path: str | None = None
    rows_are: str | None = None  # `questions` or `prompts`, if the request says so


@dataclass(frozen=True)
class Located:
    key: dict[str, Any]  # everything that decides the rows, and nothing about this machine
    local: dict[str, Any]  # what this machine needs to read them
    watched: list[str]  # the files and folders that were looked at, missing ones too
    shared: bool = False  # the rows that are evaluated are also rows of the train split
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each local file that is read
    commit: str | None = None  # of a hub dataset that was looked up
    names: list[str] = field(default_factory=list)  # of the user's files that are read, for messages
    others: dict[str, list[str]] = field(default_factory=dict)  # those that are not, by their split or as "left out"
    warnings: list[str] = field(default_factory=list)
    is_large: bool = False  # several files, which are worth caching one by one

    @property
    def process(self) -> Process:
        """A task needs a clean process, since the harness runs the task's own code and seeds the global generators."""
        return Process.WITH_TORCH if "task" in self.key else Process.CALLER


@dataclass(frozen=True)
class _Source:
    splits: list[str]
    locate: Callable[[str], Located]
    one_file: bool = False  # which then serves both roles


def splits(query: SplitQuery, pins: Pins) -> list[str]:
    """The splits that exist without holding rows out. Train, validation and test come first."""
    found = _source(query, pins).splits
    return [split for split in dict.fromkeys(["train", "validation", "test", *found]) if split in found]


def locate(query: SplitQuery, pins: Pins) -> Located:
    """The key has `by_file` if no row depends on another file, as one does that is held out by its number."""
    located = _locate(query, pins)
    is_by_row = located.key.get("hold_out", {"by_content": True}).get("by_content")
    if located.is_large and is_by_row and not (query.domain or query.rows_are):
        return replace(located, key=located.key | {"by_file": True})
    return located


def _locate(query: SplitQuery, pins: Pins) -> Located:
    source, split = _source(query, pins), query.split
    if split == ALL and query.source in OWN_DATA:
        return replace(source.locate(ALL), shared=source.splits == ["train"])
    if split == "eval" and "eval" not in source.splits:
        fallback = "train" if source.one_file else "validation"
        split = next((name for name in ("test", "validation") if name in source.splits), fallback)
    if split in ("validation", "train-rest") and "validation" not in source.splits and "train" in source.splits:
        train = source.locate("train")
        hold_out = {"keep": split, "share": query.validation_share, "seed": query.split_seed}
        if query.split_by_content:
            hold_out["by_content"] = True
        elif query.split_by_content is None and train.is_large:
            hold_out |= {"by_content": True, "at_least_one": True}
        return replace(train, key={**train.key, "hold_out": hold_out})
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
    if query.source == "task":
        return _Source(["test"], lambda _: _task(query, pins))
    if query.source == "prompts":
        return _Source(["train", "test"], lambda split: _prompts(split, pins))
    if query.source == "pydocs":
        path = catalog.pydocs_path()
        digest = pins.digest(Path(path))
        return _Source(["train", "test"], lambda split: Located({"pydocs": split, "sha256": digest}, {}, [path]))
    return _published(query.source, pins)


def _prompts(split: str, pins: Pins) -> Located:
    files = _digests([str(PROMPTS / f"{split}.jsonl")], pins)
    key = {"contents": _contents(files), "rows_are": "prompts", "domain_field": "domain" if split == "test" else None}
    return Located(key, {"paths": list(files)}, [], files=files)


def _task(query: SplitQuery, pins: Pins) -> Located:
    """Locate a harness task.

    The cache key covers every local task file, since only the harness knows a group's tasks.
    """
    if (version := library_version("lm-eval")) is None:
        raise UserError(f"{query.task} is a task of lm-evaluation-harness. Install lmstages with its `tasks` extra.")
    include_path = query.include_path and os.path.abspath(os.path.expanduser(query.include_path))
    if include_path and not os.path.isdir(include_path):
        raise UserError(f"dataset.include_path is {query.include_path}, which is not a folder.")
    folders = [root / "tasks"] if (root := _data_folder()) else []
    copies = [str(path) for folder in folders for path in sorted(folder.glob("*.*.jsonl"))]
    inside, looked_at = task_files.read_by_tasks(Path(include_path)) if include_path else ([], [])
    files = _digests([*copies, *inside], pins)
    contents = digest_of([[os.path.basename(path), digest] for path, digest in files.items()])
    key = {"task": query.task, "shots": query.shots, "harness": version, "contents": contents}
    watched = [*map(str, folders), *looked_at]
    return Located(key, {"paths": copies, "include_path": include_path}, watched, files=files)


def _files(query: SplitQuery, pins: Pins) -> _Source:
    path = str(query.path)
    found = pins.once(("listing", path), lambda: folders.find(path))
    everything = found.with_source_code() if query.split == ALL else found.data
    if not everything:
        raise filenames.no_data(path, found.left_out)
    files = pins.once(("splits", path, query.splits_from_names), lambda: _by_split(found, query.splits_from_names))

    def locate(split: str) -> Located:
        names = everything if split == ALL else files[split]
        digests = pins.once(
            ("digests", path, query.splits_from_names, split), lambda: _digests(found.paths(names), pins)
        )
        key, local = _labelled({"contents": _contents(digests)}, {"paths": list(digests)}, query, names, found.root)
        others = {other: names for other, names in files.items() if split not in (other, ALL)}
        others["left out"] = sorted(set(found.left_out) - set(everything))
        warnings = _file_warnings(query, found.root, others["left out"], [] if split == ALL else files.get("train", []))
        located = Located(key, local, found.folders, files=digests, names=names, others=others, warnings=warnings)
        return replace(located, is_large=len(names) > 1 and groups.is_large(digests))

    return _Source(list(files), locate, one_file=len(everything) == 1 and not found.is_dataset_dict)


def _by_split(found: folders.Found, from_names: bool) -> dict[str, list[str]]:
    if from_names and found.is_dataset_dict:
        splits: dict[str, list[str]] = {}
        for name in found.data:
            splits.setdefault(name.partition("/")[0], []).append(name)
        standard = {filenames.SPLITS.get(split, split): split for split in splits}
        return splits if len(standard) < len(splits) else {split: splits[own] for split, own in standard.items()}
    return filenames.by_split(found.data) if from_names and len(found.data) > 1 else {"train": found.data}


def _file_warnings(query: SplitQuery, root: str, left_out: list[str], train: list[str]) -> list[str]:
    """Warnings about files that the user may have meant otherwise."""
    warnings = []
    pointers = [os.path.join(root, name) for name in left_out if name.endswith(".dvc")]
    if absent := [pointer for pointer in pointers if not os.path.exists(pointer.removesuffix(".dvc"))]:
        warnings.append(f"The data of {absent[0]} is not here, and is left out. `dvc pull` fetches it.")
    is_known = (filenames.is_about_the_data, filenames.is_data, filenames.is_dvc_file)
    unknown = [name for name in left_out if not any(test(name) for test in is_known)]
    if unknown:
        warnings.append(
            f"{query.path}: left out {len(unknown)} of its files, such as {unknown[0]}, that are not "
            f"{filenames.NEEDED}. A glob, such as '**/*.{{py,md}}', takes every file that it matches."
        )
    unmarked = [name for name in train if filenames.looks_marked(name) and filenames.split_of(name) != "train"]
    if unmarked and query.splits_from_names and len(train) > 1:
        warnings.append(
            f"{query.path}: {unmarked[0]} is read as training data, since the names do not clearly mark splits. To "
            "evaluate on it, put it in a folder named test. dataset.splits_from_names=false turns this warning off."
        )
    return warnings


def _labelled(
    key: dict[str, Any], local: dict[str, Any], query: SplitQuery, names: list[str], root: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Add to a cache key, and to the local paths, the settings for reading the files and labelling domains."""
    key = key | {"text_field": query.text_field, "lines": "plain" if query.lines else None}
    key |= {"rows_are": query.rows_are} if query.rows_are else {}
    if query.domain not in ("file", "folder"):
        return (key | {"domain_field": query.domain} if query.domain else key), local
    if query.domain == "folder":
        names = [name.partition("/")[0] if "/" in name else os.path.basename(root) for name in names]
    return key | {"domains": digest_of(names)}, local | {"domains": names}


def _hub(query: SplitQuery, pins: Pins) -> _Source:
    repo, subset, revision = hub.full_id(str(query.id)), query.subset, query.revision
    watched = []
    known = HUB_NAMES.get((repo, subset))
    if known and revision is None and query.text_field in (None, "text", "sentence"):
        corpus = CORPORA[known]
        places = [find_copy(corpus, split) for split in corpus.splits]
        watched = [path for _, seen in places for path in seen]
        if any(paths for paths, _ in places):
            return _published(known, pins)
    found = pins.ask_hub(f"dataset {repo} {subset} {revision}", lambda: hub.look_up(repo, subset, revision))

    def locate(split: str) -> Located:
        origin = {"repo": repo, "revision": found["commit"]}
        files = found["splits"].get(split) or list(map(list, everything.items()))
        names = [name for name, _ in files]
        key, local = _labelled({"origin": origin, "files": files}, {}, query, names, repo)
        return Located(key, local, watched, commit=found["commit"], names=names, is_large=len(names) > 1)

    everything = {name: digest for files in found["splits"].values() for name, digest in files}
    one_file = len(everything) == 1 and not filenames.split_of(next(iter(everything)))
    return _Source(list(found["splits"]), locate, one_file)


def _published(name: str, pins: Pins) -> _Source:
    corpus = CORPORA[name]

    def locate(split_name: str) -> Located:
        split = corpus.splits[split_name]
        paths, watched = find_copy(corpus, split_name)
        files = _digests(list(map(str, paths)), pins)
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
        local = {"paths": list(map(str, paths)), "copy": places_of_copy(corpus, split)[0]}
        return Located(key, local, watched, files=files)

    return _Source(list(corpus.splits), locate)


def _contents(digests: dict[str, str]) -> Any:
    """Each file's format, compression and hash. The rest of its name decides nothing."""
    contents = [[*filenames.kind(path), digest] for path, digest in digests.items()]
    return contents if len(contents) <= _MAX_LISTED else digest_of(contents)


def _digests(paths: list[str], pins: Pins) -> dict[str, str]:
    digests = {}
    for path in paths:
        if not os.path.isfile(path):
            raise UserError(f"{path} is a broken link or not an ordinary file. Repair or remove it.")
        try:
            digests[path] = pins.digest(path)
        except PermissionError:
            raise UserError(f"{path} cannot be read: check its permissions.") from None
    return digests


def places_of_copy(corpus: Corpus, split: Split) -> list[list[str]]:
    """The sets of files in LMSTAGES_DATA that can stand for this split, best first."""
    own_names = [f"{corpus.folder}/{Path(name).name}" for name in split.files]
    files = [[copy] for copy in split.copies if not copy.endswith("/")]
    whole_folders = [[copy] for copy in split.copies if copy.endswith("/")]
    return [place for place in (*files, own_names, *whole_folders) if place]


def _data_folder() -> Path | None:
    if not (data := os.environ.get("LMSTAGES_DATA")):
        return None
    root = Path(os.path.abspath(os.path.expanduser(data)))
    if not root.is_dir():
        raise UserError(f"LMSTAGES_DATA is {data}, which is not a folder. Correct it or unset it.")
    return root


def find_copy(corpus: Corpus, split_name: str) -> tuple[list[Path], list[str]]:
    """The local copy's files, if there is one, and the paths looked at."""
    if (root := _data_folder()) is None:
        return [], []
    watched: list[str] = []
    for place in places_of_copy(corpus, corpus.splits[split_name]):
        paths = [root / name for name in place]
        watched += map(str, paths)
        if place[0].endswith("/") and paths[0].is_dir():
            found = folders.find(str(paths[0]))
            names = found.data
            if sum(place[0] in split.copies for split in corpus.splits.values()) > 1:  # the splits share the folder
                names = [name for name in names if (filenames.split_of(name) or "train") == split_name]
            elif not names:
                raise filenames.no_data(str(paths[0]), found.left_out)
            return list(map(Path, found.paths(names))), watched + found.folders
        if all(path.is_file() for path in paths):
            return paths, watched
    return [], watched
