"""Datasets on the hub: which files make each split, and downloading a file and checking its hash.

`datasets` resolves the splits on an empty copy of the repository's names, so it runs no script and asks no server.
"""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stages.corpus import filenames
from stages.corpus.filenames import SPLITS
from stages.messages import UserError, progress
from stages.util.files import hash_file
from stages.util.hub import DATASET_TIMEOUT, cached_file, dataset_listing, download_dataset_file, status_of
from stages.util.libraries import http_get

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
    commit, hashes, configs = list_repo(repo, revision, ADVICE)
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
    """Whether to put this name into the empty copy of the repository. `datasets` would try to read the others."""
    return (
        not name.endswith((".py", ".yaml", "README.md", "dataset_infos.json"))
        and ".." not in name.split("/")
        and name[0] != "/"
    )


def _top_folders(files: list[str]) -> list[str]:
    return sorted({name.partition("/")[0] for name in files if "/" in name})


def list_repo(repo: str, revision: str | None, advice: str) -> tuple[str, dict[str, str], list[dict[str, Any]]]:
    """The commit, each file's hash, and the subsets that the dataset card declares."""
    with _explain_failure(f"the file list of the dataset {repo}" + (f" at {revision}" if revision else ""), advice):
        info, tree = dataset_listing(repo, revision)
    files = {
        file.path: file.lfs["sha256"] if file.lfs else f"git:{file.blob_id}" for file in tree if hasattr(file, "lfs")
    }
    return str(info.sha), files, (info.card_data.get("configs") if info.card_data else None) or []


def fetch(origin: dict[str, str], name: str, digest: str, scratch: Path, advice: str) -> Path:
    """The file `name`, in the hub's cache or in `scratch`, with the given hash."""
    what = f"{name} from {origin['url'] if 'url' in origin else origin['repo']}"
    with _explain_failure(what, advice):
        if "url" in origin:
            path = _from_url(f"{origin['url']}/{name}", scratch / Path(name).name)
        elif (cached := _cached(origin, name)) and _digest(cached, digest) == digest:
            return cached
        else:
            for damaged in [cached.resolve(), cached] if cached else []:  # a link, and the file that it points to
                damaged.unlink(missing_ok=True)
            path = download_dataset_file(origin["repo"], name, origin["revision"])
    if (found := _digest(path, digest)) != digest:
        raise UserError(f"{what} has the hash {found}, not the pinned {digest}, and was not used. {advice}")
    return path


def _cached(origin: dict[str, str], name: str) -> Path | None:
    found = cached_file(origin["repo"], name, origin["revision"], "dataset")
    return Path(found) if isinstance(found, str) else None


def _from_url(url: str, path: Path) -> Path:
    """Download with the hub's HTTP client, which honours proxies and HF_HUB_OFFLINE. No token is sent."""
    with http_get(url, DATASET_TIMEOUT) as (response, blocks):
        response.raise_for_status()
        size = int(response.headers["Content-Length"]) if "Content-Length" in response.headers else None
        with path.open("wb") as file, progress(path.name, size, "B") as bar:
            for block in blocks:
                bar.update(file.write(block))
    return path


def _digest(path: Path, like: str) -> str:
    """SHA-256, or git's object id, which is all that the hub lists for small files."""
    if like.startswith("git:"):
        return "git:" + hash_file(path, "sha1", header=b"blob %d\0" % path.stat().st_size)
    return hash_file(path, "sha256")


@contextmanager
def _explain_failure(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class, and its HTTP library changes by version
        status = status_of(error)
        if status:
            cause = f"the server answered {status}"
        elif str(error):
            cause = str(error).partition("\n")[0]
        else:
            cause = type(error).__name__
        if status in (401, 403):
            cause += ", so it is gone, misspelt, or needs `hf auth login`"
        raise UserError(f"Could not fetch {what}: {cause.rstrip('.')}. {advice}") from error
