"""Reads the definition of an evaluation of format 1, which recorded fewer settings and another digest of the text."""

import re
from typing import Any

from stages.definition import Definition
from stages.models.folder import main_weights_files
from stages.models.model import weights_digest

# The settings that both formats record in the same way.
SHARED_SETTINGS = ("seqlen", "stride", "limit", "bos", "separator", "detokenizer", "specials_as_text", "canonical")
_SHARD = re.compile(r".*-\d+-of-\d+\.(safetensors|bin)")


def upgraded_definition(manifest: dict[str, Any], command: str) -> Definition:
    values = dict(manifest["counts"]["definition"])
    values["format1_text"] = values.pop("text")
    # These two changed the figure but were recorded only in its command.
    for key, count in re.findall(r" eval_dataset\.(eval_windows|eval_draws)=(\d+)", command):
        values[key] = int(count)
    model = manifest["settings"]["model"]
    values["trust_remote_code"] = model.get("trust_remote_code", False)
    if "files" in model:
        model = {"files": _weights_among(model["files"], with_code=values["trust_remote_code"])}
    elif "commit" in model:
        model = {"id": model.get("id"), "commit": model["commit"]}
    if "in_memory" not in model:
        values["weights"] = weights_digest(model)
    return Definition.from_flat(values | {"format": 1})


def _weights_among(files: dict[str, str], *, with_code: bool) -> dict[str, str]:
    """Format 1 hashed nearly every file of a model's folder. Keep those that are hashed now, going by their names."""
    names = main_weights_files(files)
    for index in [name for name in names if name.endswith(".index.json")]:
        suffix = index.split(".")[1]
        names += [name for name in files if _SHARD.fullmatch(name) and name.endswith(suffix)]
    if with_code:
        names += [name for name in files if name.startswith(("modeling", "configuration")) and name.endswith(".py")]
    return {name: files[name] for name in names}
