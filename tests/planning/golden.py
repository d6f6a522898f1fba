"""Golden outputs: what each stage writes for some fixed requests, and what each kind of model scores.

`make versions` runs this module. A stage that loads a model has a version in `stages/planning/versions.json`. Its new
digest is accepted only if its golden outputs are the same as before, or if that version has been raised.
"""

import ast
import hashlib
import json
import math
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from stages.models.model import Model
from stages.planning.graph import declarations
from stages.planning.stage import all_stages
from stages.planning.versions import (
    VERSIONS_FILE,
    canonical_form,
    code_digest,
    covered_files,
    current_digest,
    recorded_versions,
)
from stages.run.arguments import request_from
from tests.planning.kinds import kind_outputs
from tests.projects import FREE_TEXT, ROOT, unpack_format

GOLDEN_FILE = Path(__file__).with_name("golden.json")
TRAIN = ["tokenizer", "download@train", "detokenize@train", "tokenize@train", "chunk@train", "sample"]
EVAL = ["download@eval", "detokenize@eval", "tokenize@eval", "chunk@eval", "score", "evaluate"]
ROWS = {"name": "files", "path": "rows.jsonl"}
REQUESTS = [
    (list(declarations()), {"dataset": "wikitext2", "reference": "sibling"}),
    *((EVAL, {"dataset": "wikitext2", "protocol": name}) for name in ("sliding", "lm_eval", "llama_cpp", "glm")),
    *((EVAL, {"dataset": ROWS, "protocol": name}) for name in ("lambada", "lambada_strict", "lambada_last_token")),
    (EVAL, {"dataset": ROWS | {"domain": "file"}, "protocol": "documents", "budget": 300}),
    (EVAL[2:], {"dataset": {"name": "mixture", "sources": {"wikitext2": 1, "ptb_new": 1}}}),
    (EVAL, {"dataset": "ptb_new", "bos": "window", "limit": 5}),
    (TRAIN + EVAL, {"dataset": ROWS | {"sampler": "documents", "defer": True, "eval_draws": 4}}),
    (TRAIN, {"dataset": ROWS | {"sampler": "chunks"}, "eos_between": True, "stride": 24}),
    *((["chunk@train"], {"dataset": ROWS, "chunker": name}) for name in ("documents", "mistral_indexed", "glm")),
    (["sample"], {"dataset": {"name": "mixture", "sources": {"wikitext2": 1, "ptb": 1}}}),
]
OPTIONAL_ENGINES = {
    "llama_cpp": [f"llama/{name}.py" for name in ("session", "context", "library")],
    "llama_server": ["llama/server.py", "llama/program.py"],
    "mlx": ["mlx.py", "mlx_session.py"],
}
# These hold versions of libraries or stages, or are drawn by one.
NOT_COMPARED = ("manifest.json", "report.html", "results.csv")


def stage_outputs(folder):
    """For each stage, a digest of what must be exactly the same, and sums of the floats that may round otherwise."""
    project = unpack_format(1, folder) / "project"  # its models' weights are fixed, unlike newly made random ones
    for name in (
        "wikitext-2-raw/wiki.train.raw",
        "wikitext-2-raw/wiki.test.raw",
        "ptb/ptb.train.txt",
        "ptb/ptb.test.txt",
    ):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_bytes(FREE_TEXT.read_bytes())
    rows = [line.strip() for line in FREE_TEXT.read_text("utf-8").splitlines() if len(line) > 200]
    (project / "rows.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))

    exact, sums = defaultdict(hashlib.sha256), defaultdict(list)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.chdir(project)
        patch.setenv("LMSTAGES_HOME", str(folder / "home"))
        patch.setenv("LMSTAGES_DATA", str(project))
        for names, settings in REQUESTS:
            for name in names:
                stage, _, role = name.partition("@")
                common = {"model": "model", "nsamples": 4, "role": role or None, "device": "cpu"}
                out = request_from(common | settings).make(stage)[-1].folder
                floats = []
                for path in sorted(path for path in out.rglob("*.*") if path.name not in NOT_COMPARED):
                    if path.parent.name == "figures":
                        continue
                    exact[stage].update(path.name.encode() + _split_off_floats(path, floats))
                if floats:
                    sums[stage].append(float(f"{sum(floats):.7g}"))
        kinds = kind_outputs({"path": "corpus"})
    return {stage: {"exact": exact[stage].hexdigest()[:16], "sums": sums[stage]} for stage in exact} | kinds


def _split_off_floats(path, floats):
    """The file's exact part. Its floats go into the list, weighted by place so that their order counts."""
    if path.suffix == ".pt":
        return repr([row.tolist() for row in torch.load(path)]).encode()
    if path.suffix == ".npy":
        array = np.load(path)
        if array.dtype.kind != "f":
            return array.dtype.str.encode() + array.tobytes()
        values, rest = array.ravel().astype(np.float64), repr(array.shape)
    else:
        number = re.compile(r"-?\d+\.\d+(?:e[-+]?\d+)?")
        text = re.sub(r'"transformers_version": "[^"]*"', "", path.read_text("utf-8"))
        values, rest = np.array(number.findall(text), np.float64), number.sub("", text)
    floats.append(float((np.log1p(np.abs(values)) * (1 + np.arange(len(values)) % 7)).sum()))
    return rest.encode()


def are_equal(found, recorded):
    if found["exact"] != recorded["exact"] or len(found["sums"]) != len(recorded["sums"]):
        return False
    tolerance = recorded.get("tolerance", 2e-5)
    return all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(found["sums"], recorded["sums"], strict=True))


def own_code(name):
    """A digest of the code that only this output's engine runs."""
    files = OPTIONAL_ENGINES[name.rpartition(" ")[2]]
    trees = [ast.parse((ROOT / "stages/models" / file).read_bytes()) for file in files]
    return hashlib.sha256(canonical_form(trees).encode()).hexdigest()[:16]


def current_digests(versions):
    """The content of versions.json with the digests of today's code. A new stage that loads a model has version 1."""
    for path in (ROOT / "stages/models").glob("*.py"):
        if "(Model)" in path.read_text() or "(Checkpoint)" in path.read_text():
            import_module(f"stages.models.{path.stem}")
    kinds = Model.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    modules = sorted({one.__module__[len("stages.") :] for one in kinds if one.__module__.startswith("stages.")})
    names = [name for name, stage in all_stages().items() if stage.loads_model]
    for name in names:
        recorded_versions()["stages"].setdefault(name, {"version": 1, "digest": ""})
    numbers = {name: versions["stages"].get(name, {"version": 1})["version"] for name in names}
    return {
        "stages": {
            name: {"version": numbers[name], "digest": code_digest(covered_files(f"pipeline.{name}"))} for name in names
        },
        "kinds": {module.removeprefix("models."): current_digest(module) for module in modules},
    }


def needs_new_version(versions, golden, outputs):
    """The outputs that are not as they were, of stages whose code has changed while their version has not.

    An output that could not be made here counts as changed if the code that only it runs has changed.
    """
    changed, current = [], current_digests(versions)
    for name, recorded in golden.items():
        stage = name.partition(":")[0]
        if stage not in versions["stages"] or versions["stages"][stage]["version"] != recorded.get("version"):
            continue
        is_same = are_equal(outputs[name], recorded) if name in outputs else recorded["code"] == own_code(name)
        if not is_same and (versions["stages"][stage], versions["kinds"]) != (
            current["stages"][stage],
            current["kinds"],
        ):
            changed.append(name)
    return changed


def main():
    versions, golden = json.loads(VERSIONS_FILE.read_text()), json.loads(GOLDEN_FILE.read_text())
    with tempfile.TemporaryDirectory() as folder:
        outputs = stage_outputs(Path(folder))
    if changed := needs_new_version(versions, golden, outputs):
        if unchecked := [name for name in changed if name not in outputs]:
            sys.exit(f"{unchecked[0]} needs its engine. llama.cpp's programs must be on the PATH.")
        sys.exit(f"These outputs have changed: {', '.join(changed)}. Raise their stages' versions in {VERSIONS_FILE}.")
    for name, found in outputs.items():
        if name not in golden or not are_equal(found, golden[name]):
            print(f"Recorded new golden outputs of {name}.")
            golden[name] = found
        if name.endswith(tuple(OPTIONAL_ENGINES)):
            golden[name]["code"] = own_code(name)
    versions = current_digests(versions)
    for stage, entry in versions["stages"].items():
        for name in (name for name in golden if name.partition(":")[0] == stage):
            golden[name]["version"] = entry["version"]
    VERSIONS_FILE.write_text(json.dumps(versions, indent=1) + "\n")
    GOLDEN_FILE.write_text(json.dumps(golden, indent=1) + "\n")


if __name__ == "__main__":
    main()
