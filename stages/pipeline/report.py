"""Write tables and an HTML page for one run's evaluation, checked against its calibration sample."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stages.pipeline import evaluate
from stages.pipeline.records import Counts, Runtime
from stages.planning.command import shared_paths
from stages.planning.context import Context
from stages.planning.stage import BOTH_ROLES, Stage, Step
from stages.reporting.write import write_report
from stages.result.overlap import Sample, with_overlaps
from stages.result.paths import without_paths
from stages.result.result import Result
from stages.util.files import read_json


@dataclass(frozen=True)
class Settings:
    labels: dict[str, Any] = field(default_factory=dict)  # the result's name, tags and commands


@dataclass(frozen=True)
class Inputs:
    sample: Path
    evaluate: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    results = [] if _was_skipped(inputs.evaluate) else [Result.of_folder(inputs.evaluate, settings.labels)]
    samples = [] if _was_skipped(inputs.sample) else [Sample.of_folder(inputs.sample)]
    return {"text": write_report(with_overlaps(results, samples), out)}


def _was_skipped(folder: Path) -> bool:
    return "skipped" in read_json(folder / "manifest.json")["settings"]


def plan_step(context: Context, role: str) -> Step:
    labels = {} if context.step("evaluate").skip_reason else evaluate.labels(context)
    return context.new_step("report", Settings(labels and without_paths(labels, shared_paths(context))))


STAGE = Stage(
    name="report",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("sample", "evaluate"),
    roles=BOTH_ROLES,
    libraries=("matplotlib",),
)
