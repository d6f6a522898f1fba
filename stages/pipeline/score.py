"""Run the model on the protocol's windows, and keep an entry for each scored token."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from stages.files import read_json
from stages.models.model import Model
from stages.pipeline.model_run import MODEL_LIBRARIES, job_for
from stages.pipeline.records import DERIVED, Counts, ScoreFacts
from stages.pipeline.runtime import Runtime
from stages.run_options import ResolvedOptions

LIBRARIES = MODEL_LIBRARIES


@dataclass(frozen=True)
class Settings:
    options: ResolvedOptions = field(metadata=DERIVED)  # a definition takes them from the facts of the run
    keep_correct: bool = field(metadata=DERIVED)  # whether to record if each token was the first choice


@dataclass(frozen=True)
class Inputs:
    model: Model
    chunk: Path
    reference: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    from stages.scoring.scorer import score

    job = replace(job_for(settings.options, inputs.chunk, runtime), accuracy=settings.keep_correct)
    reference = read_json(inputs.reference / "data/facts.json") or None
    if reference:
        job = replace(job, reference=inputs.reference / "data")
    scores = score(inputs.model, job, runtime.executor)
    facts = ScoreFacts(scores.facts, reference)
    facts.save(out)
    for name, values in scores.arrays.items():
        np.save(out / f"data/{name}.npy", values)
    return scores.facts | {"notes": facts.notes}
