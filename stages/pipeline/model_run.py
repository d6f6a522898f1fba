"""What the two stages that run a model share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.models.source import Loading, ModelSource
from stages.pipeline.records import ModelSize, TokenFacts
from stages.pipeline.runtime import Runtime
from stages.ragged import Ragged
from stages.windows.plan import Plan

MODEL_LIBRARIES = ("llama-cpp-python", "peft", "torch", "transformers")


@dataclass(frozen=True)
class ModelSettings:
    dtype: str = "auto"
    trust_remote_code: bool = False
    logits: str = "float32"
    engine: str | None = None  # only a GGUF file has one


def scorer_arguments(settings: ModelSettings, model: ModelSource, chunk: Path, runtime: Runtime) -> dict[str, Any]:
    facts = TokenFacts.load(chunk)
    return {
        "model": model.open(Loading(settings.dtype, settings.trust_remote_code, runtime.device, settings.engine)),
        "ids": Ragged.open(chunk / "data"),
        "plan": Plan.open(chunk / "data/plan.npy"),
        "seqlen": facts.seqlen,
        "vocab_size": facts.vocab_size,
        "logits": settings.logits,
        "batch_size": runtime.batch_size,
        "executor": runtime.executor,
    }


def size_of(model: ModelSource, run_facts: dict[str, Any]) -> ModelSize:
    return ModelSize(model.stored_bytes(), model.parameters() or run_facts["parameters"])
