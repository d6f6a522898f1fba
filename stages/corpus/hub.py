"""Any hub dataset as plain data files: which files make each split of a subset. No dataset script is ever run."""

import re
import tempfile
from pathlib import Path
from typing import Any

from stages.corpus import fetch, filenames
from stages.corpus.split_names import SPLITS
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
    if not any(map(filenames.is_data, hashes)):
        raise filenames.no_data(f"The dataset {repo}", hashes)
    splits = _resolve(repo, subset, list(hashes), configs)
    for word, split in SPLITS.items():
        if word in splits and split not in splits:
            splits[split] = splits[word]
    return {"commit": commit, "splits": {split: [[name, hashes[name]] for name in splits[split]] for split in splits}}


def _resolve(repo: str, subset: str | None, names: list[str], configs: list[dict[str, Any]]) -> dict[str, list[str]]:
    """The files that `datasets` takes for each split.

    It is shown a folder with the repository's names and subsets but no content, so it runs no script.
    """
    import datasets
    import yaml

    if re.search(r"://|\.\./|'/", repr([[config.get("data_files"), config.get("data_dir")] for config in configs])):
        raise UserError(f"The card of {repo} names files outside the repository. {ADVICE}")
    subsets = [str(config["config_name"]) for config in configs] or ["default", *_top_folders(names)]
    if subset not in (None, *subsets):
        raise UserError(f"{repo} has no subset {subset!r}. Set dataset.subset to one of: {', '.join(subsets)}.")
    options = {"name": subset} if configs or subset in (None, "default") else {"data_dir": subset}
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve() / "repository"
        for name in filter(_is_shown, names):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("-")
        if configs:
            (root / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
        try:
            files = datasets.load_dataset_builder(
                str(root), cache_dir=f"{temporary}/cache", **options
            ).config.data_files
        except Exception as error:  # `datasets` raises many kinds
            if subset is None and len(configs) > 1:
                raise UserError(
                    f"{repo} has several subsets. Set dataset.subset to one of: {', '.join(subsets)}."
                ) from None
            cause = str(error).replace(str(root), repo).partition("\n")[0][:300]
            raise UserError(f"`datasets` finds no data files in {repo}: {cause}\n{ADVICE}") from None
        splits = {str(split): [Path(path).relative_to(root).as_posix() for path in files[split]] for split in files}
    if unreadable := [name for paths in splits.values() for name in paths if not filenames.kind(name)[0]]:
        raise UserError(f"The data of {repo} are files such as {unreadable[0]}, not {filenames.NEEDED}.")
    return splits


def _is_shown(name: str) -> bool:
    """`datasets` would read these files, which here are empty."""
    return (
        not name.endswith((".py", ".yaml", "README.md", "dataset_infos.json"))
        and ".." not in name.split("/")
        and name[0] != "/"
    )


def _top_folders(files: list[str]) -> list[str]:
    return sorted({name.partition("/")[0] for name in files if "/" in name})
