"""The stages as a `dvc.yaml` declares them."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from stages.messages import UserError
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


def read_declarations(dvc_yaml: Path) -> dict[str, Declaration]:
    """Our stages after `configure`, in the file's order. A project may have stages of its own too."""
    found = {}
    for stage, entry in load_stages(dvc_yaml).items():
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
    """A stage that is not in dvc.yaml lists no inputs, so all of them are keyed through its settings file."""
    if name in declarations():
        return declarations()[name]
    stage, _, role = name.partition("@")
    place, command = f"{role}/{stage}" if role else stage, f"python -m stages.{stage} --dvc {role}".strip()
    return Declaration(name, command, f"out/settings/{place}.json", (), f"out/{place}")


def required_files(declaration: Declaration) -> list[str]:
    """The files that DVC expects in the stage's folder even when it is skipped."""
    paths = [dep for other in declarations().values() for dep in other.deps] + _load(TEMPLATE / "dvc.yaml")["metrics"]
    paths.append("out/evaluate/metrics.json")  # which projects may list among their metrics
    inside = (declaration.path_in_output(path) for path in paths)
    return sorted({"data/facts.json", *(path for path in inside if path and path != "data")})


def is_ours(command: object) -> bool:
    return bool(re.fullmatch(r"python -m stages\.(configure|\w+ --dvc.*)", str(command)))


def load_stages(dvc_yaml: Path) -> dict[str, Any]:
    try:
        return {name: dict(entry) for name, entry in _load(dvc_yaml).get("stages", {}).items()}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{dvc_yaml} is not a valid dvc.yaml: {error}") from None


def _load(dvc_yaml: Path) -> dict[str, Any]:
    return yaml.load(dvc_yaml.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
