"""Run the reference model once, and keep what candidates are compared with. Empty when there is none."""

from dataclasses import dataclass
from pathlib import Path

from stages.models.source import ModelSource
from stages.pipeline.records import Counts, JsonRecord, TokenFacts
from stages.pipeline.runtime import Runtime
from stages.ragged import Ragged
from stages.windows.plan import Plan

LIBRARIES = ("torch", "transformers")


@dataclass(frozen=True)
class Settings:
    dtype: str = "auto"
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Inputs:
    chunk: Path
    model: ModelSource | None = None


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    JsonRecord().save(out)  # DVC needs `data/` to hold a file even when there is no reference
    if inputs.model is None:
        return {}
    from stages.scoring.reference import write_reference

    facts = TokenFacts.load(inputs.chunk)
    return write_reference(
        inputs.model.open(settings.dtype, settings.trust_remote_code, runtime.device),
        Ragged.open(inputs.chunk / "data"),
        Plan.open(inputs.chunk / "data/plan.npy"),
        out / "data",
        seqlen=facts.seqlen,
        vocab_size=facts.vocab_size,
        batch_size=runtime.batch_size,
        executor=runtime.executor,
    )
