"""The stages as a `dvc.yaml` declares them, and the steps that a request makes of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from stages.tokens.tokenizer import Tokenizer
from stages.util.external import External
from stages.util.files import TEMPLATE


@dataclass(frozen=True)
class Declaration:
    """A stage of dvc.yaml, or one role's branch of it. The paths are relative to the project."""

    name: str  # as DVC shows it, such as chunk@train
    command: str
    settings_file: str
    deps: tuple[str, ...]  # all but the settings file
    output: str

    def path_in_output(self, dep: str) -> str | None:
        """The path of another stage's dependency within this stage's output: "" for all of it, and None for outside."""
        if f"{dep}/".startswith(f"{self.output}/"):
            return dep[len(self.output) + 1 :]
        return None


@dataclass(frozen=True)
class Input:
    """Files of another step's folder. The stage is given `open` of a folder that holds only these."""

    name: str  # the field of the stage's `Inputs`
    step: "Step"
    paths: tuple[str, ...]
    open: Callable[[Path], Any] = Path
    listed: bool = True  # in dvc.yaml. An input that only some requests have is keyed through the settings file
    repeated: bool = False  # the field is a list


@dataclass(frozen=True, eq=False)
class Step:
    """A stage with everything that one request gives it. This is all that the runner knows of a stage."""

    stage: str
    module: ModuleType
    declaration: Declaration
    code: str  # the digest of the stage's code, or the version of a stage that loads a model
    settings: Any
    inputs: tuple[Input, ...]
    externals: dict[str, External] = field(default_factory=dict)
    skip_reason: str | None = None  # set, in place of the settings, if the dataset cannot serve this branch
    title: str = ""  # for the progress bar of a step that runs a model

    @property
    def name(self) -> str:
        return self.declaration.name

    def upstream(self) -> list["Step"]:
        """This step and all that it depends on, each after its own inputs."""
        steps = [step for source in self.inputs for step in source.step.upstream()]
        return list(dict.fromkeys([*steps, self]))


def read_declarations(dvc_yaml: Path) -> dict[str, Declaration]:
    """Our stages after `configure`, in the file's order. A project may have stages of its own too."""
    found = {}
    for stage, entry in _load(dvc_yaml)["stages"].items():
        body = entry.get("do", entry)
        if not str(body.get("cmd")).startswith(f"python -m stages.{stage} --dvc"):
            continue
        for role in entry.get("foreach", [None]):
            texts = (body["cmd"], body["outs"][0], *body["deps"])
            command, output, *deps = (str(text).replace("${item}", str(role)) for text in texts)
            settings_file = f"out/settings/{stage}.json" if role is None else f"out/settings/{role}/{stage}.json"
            deps = [dep for dep in deps if dep != settings_file]
            name = stage if role is None else f"{stage}@{role}"
            found[name] = Declaration(name, command, settings_file, tuple(deps), output)
    return found


@cache
def declarations() -> dict[str, Declaration]:
    """The package's own graph, which every command and call follows whatever a project's dvc.yaml says."""
    return read_declarations(TEMPLATE / "dvc.yaml")


def declaration_of(name: str) -> Declaration:
    """Two stages are in no dvc.yaml, since few requests have them. `replies` is an input that `chunk` does not list."""
    stage, _, role = name.partition("@")
    if stage not in ("replies", "sensitivity"):
        return declarations()[name]
    source = f"out/{role}/tokenize" if role else "out/eval/chunk"
    deps = tuple(
        f"{source}/data/{file}" for file in ("values.npy", "offsets.npy", "facts.json", *["plan.npy"] * (not role))
    )
    place = f"{role}/{stage}" if role else stage
    command = f"python -m stages.{stage} --dvc {role}".strip()
    return Declaration(name, command, f"out/settings/{place}.json", deps, f"out/{place}")


def required_files(declaration: Declaration) -> list[str]:
    """The files that DVC expects in the stage's folder even when it is skipped."""
    paths = [dep for other in declarations().values() for dep in other.deps] + _load(TEMPLATE / "dvc.yaml")["metrics"]
    inside = (declaration.path_in_output(path) for path in paths)
    return sorted({"data/facts.json", *(path for path in inside if path and path != "data")})


def _load(dvc_yaml: Path) -> dict[str, Any]:
    return yaml.load(dvc_yaml.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@dataclass(frozen=True)
class Objects:
    tokenizer: Tokenizer | None = None
    tokenizer_context: int | None = None  # its `model_max_length`, which stands in for the context of an unnamed model
    tokenizer_name: str = ""  # the hub id or folder that it was loaded from
    tokenizer_is_slow: bool = False  # it is a slow tokenizer of transformers 4
    model: Any = None
    reference: Any = None
    has_text: bool = False  # whether a dataset is in memory
    call: str | None = None  # the call as Python text, shown where no command could repeat it
