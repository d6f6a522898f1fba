"""Run the reference model once, and keep what candidates are compared with. Empty when there is none."""

from dataclasses import dataclass, field
from pathlib import Path

from stages.models.model import Model
from stages.pipeline import score
from stages.pipeline.records import DERIVED, Counts, JsonRecord, Runtime
from stages.scoring.run_options import ResolvedOptions

LIBRARIES = score.LIBRARIES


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
    from stages.scoring.scorer import write_reference

    job = score.job_for(settings.options, inputs.chunk, runtime)
    return write_reference(inputs.model, job, runtime.executor, out / "data")
