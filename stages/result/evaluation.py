"""The fields that a result takes from the folder of the evaluate stage. They never change."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from stages.result.store import Fields
from stages.util.files import digest_of, hash_file, read_json
from stages.windows.plan import Plan


def paths_in(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in folder.iterdir() if path.is_file()}


def read_evaluation(paths: dict[str, Path]) -> Fields:
    """`paths` are the folder's files, by name."""
    manifest = read_json(paths["manifest.json"])
    plan = Plan.open(paths["plan.npy"])
    scored = hashlib.sha256(np.stack([plan.start, plan.length, plan.score_from]).data)
    scored.update(np.load(paths["targets.npy"]).astype(np.uint32).data)
    if "choices.npy" in paths:  # the same tokens with other labels give another accuracy
        scored.update(np.load(paths["choices.npy"]).data)
    return {
        "files": manifest["outputs"] | {"manifest.json": hash_file(paths["manifest.json"])},
        "settings": manifest["counts"]["definition"],
        "measured": read_json(paths["metrics.json"]),
        "scored_digest": scored.hexdigest()[:8],
        "model_file": manifest["counts"].get("model_file"),
        "rows_digest": manifest["counts"].get("rows_digest"),
        "own_notes": manifest["counts"].get("notes", []),
        **(read_json(paths["domains.json"]) if "domains.json" in paths else {}),
    }


def result_id(files: dict[str, str], name: str, tags: dict[str, Any]) -> str:
    """The id of a result. Two homes that make the same result give it the same id."""
    return digest_of([files, name, tags])[:16]
