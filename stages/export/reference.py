"""Runs a reference, and writes it as one file for others to compare their models with."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from stages.messages import UserError
from stages.planning.command import reference_command, shared_paths
from stages.planning.context import Context
from stages.planning.exported import decided_values
from stages.planning.release import chat_facts
from stages.result.definition import ModelFacts
from stages.result.paths import without_paths
from stages.run.request import Request
from stages.run.steps import checked_steps, make_steps
from stages.scoring.reference_file import SUFFIX, ReferenceFile, is_reference_file, write_reference_file
from stages.tokens.frozen import FILES
from stages.util.files import json_bytes, read_json
from stages.util.libraries import library_version
from stages.windows.plan import Plan


def export_reference(request: Request, path: Path, forced: set[str] | None = None) -> dict[str, Any]:
    """Returns the file's facts."""
    given = request.params | request.given
    _check_destination(path)
    if not given.get("reference") or is_reference_file(given["reference"]):
        raise UserError("Name the original model with reference=, as in `export reference FILE reference=original`.")
    if "model" not in request.given:  # the tokenizer and the context are then the reference's
        own = {"model": given["reference"], "revision": given.get("reference_revision")}
        request = replace(request, params=request.params | own)
    if forced is not None:
        request.forget_memos()
    with request.running() as (context, runner):
        if context.frozen(context.tokenizer_step("eval")).options["kind"] == "python":
            raise UserError("This tokenizer runs Python code of its own, and a reference file holds no code.")
        make_steps(context, runner, checked_steps(context, "reference", request.checked), forced)
        tensors = _tensors(context)
        write_reference_file(path, tensors, facts := _facts(context, tensors))
    return facts


def _check_destination(path: Path) -> None:
    """Only an earlier reference file is replaced, and never a model's weights."""
    if not is_reference_file(path):
        raise UserError(f"A reference file's name ends in {SUFFIX}, and {path.name} does not.")
    try:
        if path.exists() and ReferenceFile(path).facts:
            return
    except (UserError, IsADirectoryError):
        raise UserError(f"{path} exists, and is no reference file. Remove it, or give another name.") from None


def _tensors(context: Context) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name, step in (("chunk", context.step("chunk@eval")), ("reference", context.step("reference"))):
        folder = context.outputs.folder(step)
        for path in (folder / "provenance.json", *folder.glob("data/*")):
            if path.exists():
                content = np.load(path, mmap_mode="r") if path.suffix == ".npy" else _shared(context, read_json(path))
                tensors[f"{name}/{path.relative_to(folder).as_posix()}"] = content
    # How the reference was placed is a fact about this machine.
    tensors["reference/data/facts.json"] |= {"placement": None}
    tensors["chunk/data/values.npy"] = _only_in_windows(
        tensors["chunk/data/values.npy"], tensors["chunk/data/plan.npy"]
    )
    tensors = {name: json_bytes(one) if name.endswith(".json") else one for name, one in tensors.items()}
    tokenizer = context.outputs.folder(context.tokenizer_step("eval"))
    # A chat template is a program, so it is left out.
    files = {name: (tokenizer / name).read_bytes() for name in FILES} | {"chat.json": b"{}"}
    return tensors | {f"tokenizer/{name}": content for name, content in files.items()}


def _only_in_windows(ids: np.ndarray, plan: np.ndarray) -> np.ndarray:
    """The ids with zeros for all the text that no window holds, so that a budget also limits what is published."""
    windows = Plan(*plan)
    kept = np.zeros(int((windows.start + windows.length).max()), ids.dtype)
    for start, stop in zip(windows.start, windows.start + windows.length, strict=True):
        kept[start:stop] = ids[start:stop]
    return kept


def _facts(context: Context, tensors: dict[str, Any]) -> dict[str, Any]:
    models, pins = context.models, context.pins
    reference, options, evaluation = (
        models.reference,
        models.reference_options,
        asdict(context.step("evaluate").settings),
    )
    assert reference and options
    definition = {key: value for key, value in evaluation["definition"].items() if key not in ModelFacts.names()}
    original = {
        "label": reference.label,
        "weights": reference.digest(pins),
        "commit": reference.commit,
        "command": without_paths({"command": reference_command(context)}, shared_paths(context))["command"],
        "context": reference.context,
        "options": asdict(options),
        "token_config": reference.token_config(),
        "stop_ids": reference.stop_ids(pins),
        "chat": chat_facts(context.frozen(context.tokenizer_step("eval")).chat),
    }
    facts: dict[str, Any] = {
        "lmstages": library_version("lmstages"),
        "original": original,
        "evaluation": evaluation | {"definition": definition, "notes": [], "model_file": None},
        "chunk": asdict(context.step("chunk@eval").settings),
        "keys": decided_values(context.config_for("eval"), models),
        "notes": list(dict.fromkeys(context.warnings)),
        "tokens": len(tensors["reference/data/states.npy"]),
    }
    return _shared(context, facts)


def _shared(context: Context, content: Any) -> Any:
    """JSON data without the paths of this machine."""
    paths = {json.dumps(typed)[1:-1]: json.dumps(path)[1:-1] for typed, path in shared_paths(context).items()}
    return json.loads(without_paths({"own_notes": [json.dumps(content)]}, paths)["own_notes"][0])
