"""Checks that a folder which a user passes in is the output of the right stage."""

from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.util.files import read_json

DEFERRED = "This dataset is tokenized only as it is drawn from. Add dataset.defer=false to tokenize it all."


def manifest_of(folder: Path | str, stage: str) -> dict[str, Any]:
    path = Path(folder) / "manifest.json"
    manifest = read_json(path) if path.is_file() else {}
    if manifest.get("stage") != stage:
        raise UserError(f"{folder} is no output of the {stage} stage. Pass the folder from stages.build({stage!r}).")
    if reason := manifest.get("settings", {}).get("skipped"):
        raise UserError(f"{folder} was left empty. {reason}")
    return manifest
