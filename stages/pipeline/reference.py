"""Run the reference model once, and keep what candidates are compared with. Empty when there is none."""

from dataclasses import dataclass, field
from pathlib import Path

from stages.models.model import Model
from stages.pipeline.jobs import MODEL_LIBRARIES, RUN_KEYS, job_for
from stages.pipeline.records import Counts, JsonRecord, Runtime
from stages.planning.context import Context
from stages.planning.datasets import (
    label_of,
)
from stages.planning.stage import Need, Stage, Step
from stages.scoring.run_options import ResolvedOptions
from stages.util.files import write_atomically
from stages.util.keys import DERIVED


@dataclass(frozen=True)
class Settings:
    options: ResolvedOptions | None = field(default=None, metadata=DERIVED)


@dataclass(frozen=True)
class Inputs:
    chunk: Path
    model: Model | None = None


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    if inputs.model is None or settings.options is None:
        return JsonRecord().save(out)  # DVC needs `data/` to hold a file even when there is no reference
    if file := inputs.model.exported:  # its states stay in the file, and are only checked here
        for name in file.names_under("reference"):
            file.check(name)
        write_atomically(out / "data/facts.json", file.text("reference/data/facts.json").encode())
        return {}
    from stages.scoring.scorer import write_reference

    job = job_for(settings.options, inputs.chunk, runtime)
    return write_reference(inputs.model, job, runtime.executor, out / "data")


def plan_step(context: Context, role: str) -> Step:
    context.require("chunk@eval")
    model, settings = context.models.reference, Settings(context.models.reference_options)
    if model is None:
        return context.new_step("reference", settings)
    if model.exported:
        return context.new_step("reference", settings, model=model.weights(context.pins))
    title = f"Running the reference {Path(model.label).name} on {label_of(context.config.eval_dataset)}"
    return context.new_step("reference", settings, models=[model], title=title, model=model.weights(context.pins))


STAGE = Stage(
    name="reference",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("chunk",),
    loads_model=True,
    libraries=MODEL_LIBRARIES,
    keys=RUN_KEYS,
    needs={"reference_revision": Need(lambda config, _: config.reference, "a reference")},
)
