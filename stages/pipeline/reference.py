"""Run the reference model once, and keep what candidates are compared with. Empty when there is none."""

from dataclasses import dataclass
from pathlib import Path

from stages.models.source import ModelSource
from stages.pipeline.model_run import MODEL_LIBRARIES, ModelSettings, scorer_arguments, size_of
from stages.pipeline.records import Counts, JsonRecord
from stages.pipeline.runtime import Runtime

LIBRARIES = MODEL_LIBRARIES
Settings = ModelSettings


@dataclass(frozen=True)
class Inputs:
    chunk: Path
    model: ModelSource | None = None


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    JsonRecord().save(out)  # DVC needs `data/` to hold a file even when there is no reference
    if inputs.model is None:
        return {}
    from stages.scoring.reference import write_reference

    facts = write_reference(out=out / "data", **scorer_arguments(settings, inputs.model, inputs.chunk, runtime))
    return facts | size_of(inputs.model, facts).save(out)
