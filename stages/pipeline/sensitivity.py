"""Write the tables and the heat map that say which tensors of a model lose the quality. This loads no model."""

from dataclasses import dataclass
from pathlib import Path

from stages.pipeline import estimate
from stages.pipeline.records import Counts, Runtime
from stages.planning.context import Context
from stages.planning.stage import Input, Stage, Step
from stages.reporting.sensitivity import write_sensitivity
from stages.util.files import read_json


@dataclass(frozen=True)
class Settings:
    pass


@dataclass(frozen=True)
class Inputs:
    estimate: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    return write_sensitivity(read_json(inputs.estimate / "estimates.json"), out)


def plan_step(context: Context, role: str) -> Step:
    estimates = Input("estimate", context.require("estimate"), ("estimates.json",))
    return context.new_step("sensitivity", Settings(), [estimates])


STAGE = Stage(
    name="sensitivity",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("estimate",),
    libraries=("matplotlib",),
    ignores=estimate.ignores,
)
