"""Run the model on the protocol's windows, and keep an entry for each scored token."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stages.models.source import ModelSource
from stages.pipeline.records import DERIVED, Counts, ScoreFacts, TokenFacts
from stages.pipeline.runtime import Runtime
from stages.ragged import Ragged
from stages.windows.plan import Plan

LIBRARIES = ("torch", "transformers")


@dataclass(frozen=True)
class Settings:
    dtype: str
    trust_remote_code: bool
    keep_correct: bool = field(metadata=DERIVED)  # whether to record if each token was the model's first choice


@dataclass(frozen=True)
class Inputs:
    model: ModelSource
    chunk: Path
    reference: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    from stages.scoring.scorer import score

    facts, reference = TokenFacts.load(inputs.chunk), inputs.reference / "data"
    scores = score(
        inputs.model.open(settings.dtype, settings.trust_remote_code, runtime.device),
        Ragged.open(inputs.chunk / "data"),
        Plan.open(inputs.chunk / "data/plan.npy"),
        seqlen=facts.seqlen,
        vocab_size=facts.vocab_size,
        batch_size=runtime.batch_size,
        executor=runtime.executor,
        reference=reference if (reference / "head.json").exists() else None,
        accuracy=settings.keep_correct,
    )
    counts = ScoreFacts(**scores.facts).save(out)
    for name, values in scores.arrays.items():
        np.save(out / f"data/{name}.npy", values)
    return counts
