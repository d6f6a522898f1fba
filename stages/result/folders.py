"""The folder that `evaluate --out` writes. It holds its results whole, so it is read in any home.

metrics.json    the headline metrics, for `dvc metrics` and `dvc exp show`
results.json    the format, and each result's labels and subfolder
NAME/           the files of one evaluation
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.result.evaluation import paths_in
from stages.result.paths import paths_of, without_paths
from stages.result.result import Result
from stages.result.store import Fields
from stages.scoring.metrics import headline
from stages.util.files import hash_file, json_bytes, read_cached_json
from stages.util.out_folder import write_out_folder

INDEX, FORMAT = "results.json", 1
_LABELS = ("name", "tags", "size_label", "is_named", "command", "reference_command", "reference_commit", "version")


def write_results(results: Sequence[Result], folder: Path) -> None:
    files: dict[str, Path | bytes] = {}
    entries, metrics = list[Fields](), dict[str, Any]()
    shared = [without_paths(one.to_fields(), paths_of(one.to_fields())) for one in results]
    labels = [{key: fields[key] for key in (*_LABELS, "own_notes")} for fields in shared]
    places = [(own["name"], result.settings["dataset"]) for own, result in zip(labels, results, strict=True)]
    varying = [index for index in (0, 1) if len({place[index] for place in places}) > 1]
    for result, own, place in zip(results, labels, places, strict=True):
        stem = re.sub(r"[^\w-]+", "-", "-".join(place[index] for index in {*varying, 1}).lower()).strip("-")[-80:]
        subfolder = _unused(stem or "result", {entry["folder"] for entry in entries})
        entries.append(own | {"folder": subfolder, "overlaps": result.overlaps})
        files |= {f"{subfolder}/{name}": result.path(name) for name in result.files}
        keys = [place[index] for index in varying]
        metrics[_unused(" ".join(keys) or subfolder, set(metrics))] = headline(result.metrics)
    files["metrics.json"] = json_bytes(metrics if len(metrics) > 1 else next(iter(metrics.values())))
    write_out_folder(folder, files | {INDEX: json_bytes({"format": FORMAT, "results": entries})})


def load_results(*folders: str | Path) -> list[Result]:
    """The results in folders that `lmstages evaluate --out` wrote, in their order. No home is read or changed."""
    return [_result(folder, entry) for folder in dict.fromkeys(map(Path, folders)) for entry in _entries(folder)]


def holds_results(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def _unused(name: str, taken: set[str]) -> str:
    return next(one for one in (name, *(f"{name}-{number}" for number in range(2, len(taken) + 3))) if one not in taken)


def _entries(folder: Path) -> list[Fields]:
    if not folder.exists():
        raise UserError(f"{folder} does not exist. If DVC tracks it, run `dvc pull`.")
    index = read_cached_json(folder / INDEX)
    if not isinstance(index, dict) or "results" not in index:
        problem = f"has a damaged {INDEX}" if holds_results(folder) else f"has no {INDEX}"
        raise UserError(f"{folder} {problem}. Give a folder that `lmstages evaluate --out` wrote.")
    if index.get("format") != FORMAT:
        raise UserError(f"A later release of lmstages wrote {folder}. Upgrade to read it.")
    return index["results"]


def _result(folder: Path, entry: Fields) -> Result:
    inside = (folder / Path(entry["folder"]).name).absolute()
    listed = (read_cached_json(inside / "manifest.json") or {}).get("outputs") or {"manifest.json": ""}
    present = paths_in(inside) if inside.is_dir() else {}
    if damaged := [name for name, md5 in listed.items() if name not in present or hash_file(present[name]) != md5]:
        raise UserError(
            f"{inside / damaged[0]} is missing or has been changed. Run `dvc checkout`, or the folder's own command. "
            "If git holds the folder, keep it from converting line ends."
        )
    return Result.of_folder(inside, entry)
