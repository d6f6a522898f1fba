"""Write tables and an HTML page for one run's evaluation, checked against its calibration sample."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stages.files import read_json
from stages.pipeline.records import Counts
from stages.pipeline.runtime import Runtime
from stages.reporting.figures import Figure
from stages.reporting.write import write_report

LIBRARIES = ("matplotlib",)


@dataclass(frozen=True)
class Settings:
    model: str
    command: str
    tags: dict[str, Any] = field(default_factory=dict)
    size_bytes: int | None = None


@dataclass(frozen=True)
class Inputs:
    sample: Path
    evaluate: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    figure = Figure(inputs.evaluate, settings.model, settings.command, None, settings.tags, settings.size_bytes)
    figures = [] if _was_skipped(inputs.evaluate) else [figure]
    samples = [] if _was_skipped(inputs.sample) else [inputs.sample]
    return {"text": write_report(figures, samples, out)}


def _was_skipped(folder: Path) -> bool:
    return "skipped" in read_json(folder / "manifest.json")["settings"]
