"""Write tables and an HTML page for one run's evaluation, checked against its calibration sample."""

from dataclasses import dataclass
from pathlib import Path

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


@dataclass(frozen=True)
class Inputs:
    sample: Path
    evaluate: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    figures = [] if _was_skipped(inputs.evaluate) else [Figure(inputs.evaluate, settings.model, settings.command)]
    samples = [] if _was_skipped(inputs.sample) else [inputs.sample]
    return {"text": write_report(figures, samples, out)}


def _was_skipped(folder: Path) -> bool:
    return "skipped" in read_json(folder / "manifest.json")["settings"]
