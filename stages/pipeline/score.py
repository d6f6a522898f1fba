"""Run the model on the protocol's windows, and keep an entry for each scored token."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from stages.models.source import ModelSource
from stages.pipeline.model_run import MODEL_LIBRARIES, ModelSettings, scorer_arguments, size_of
from stages.pipeline.records import DERIVED, Counts, ModelSize, ScoreFacts
from stages.pipeline.runtime import Runtime

LIBRARIES = MODEL_LIBRARIES


@dataclass(frozen=True)
class Settings(ModelSettings):
    keep_correct: bool = field(default=False, metadata=DERIVED)  # whether to record if each token was the first choice


@dataclass(frozen=True)
class Inputs:
    model: ModelSource
    chunk: Path
    reference: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    from stages.scoring.scorer import score

    model, reference = inputs.model, inputs.reference / "data"
    has_reference = (reference / "head.json").exists()
    scores = score(
        **scorer_arguments(settings, model, inputs.chunk, runtime),
        reference=reference if has_reference else None,
        accuracy=settings.keep_correct,
    )
    facts = scores.facts | asdict(size_of(model, scores.facts))
    if has_reference:
        facts["reference_size"] = asdict(ModelSize.load(inputs.reference))
    counts = ScoreFacts(**facts).save(out)
    for name, values in scores.arrays.items():
        np.save(out / f"data/{name}.npy", values)
    return counts
