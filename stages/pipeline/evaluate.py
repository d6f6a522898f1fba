"""Derive the metrics from the kept scores, and record what they mean. This loads no model."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stages.files import json_bytes, read_json
from stages.pipeline.records import DERIVED, Counts, Provenance, ScoreFacts
from stages.pipeline.runtime import Runtime
from stages.ragged import Ragged
from stages.reporting.passages import worst
from stages.scoring.metrics import size_metrics, summarize, window_sums
from stages.tokens.tokenizer import Tokenizer
from stages.windows.plan import NO_PREFIX, Plan

LIBRARIES = ("numpy", "tokenizers", "torch", "transformers")
_HOW_IT_RAN = ("dtype", "logits", "engine_build", "kv_cache", "flash_attention")


@dataclass(frozen=True)
class Settings:
    passage: str | None  # if set, perplexity and accuracy are per passage
    accuracy: str | None  # the name of that metric
    definition: dict[str, Any] = field(default_factory=dict, metadata=DERIVED)


@dataclass(frozen=True)
class Inputs:
    score: Path
    chunk: Path
    tokenizer: Tokenizer


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    data, provenance, scoring = inputs.chunk / "data", Provenance.load(inputs.chunk), ScoreFacts.load(inputs.score)
    ids, plan = Ragged.open(data).values, Plan.open(data / "plan.npy")
    arrays = {}
    for path in sorted((inputs.score / "data").glob("*.npy")):
        arrays[path.stem] = np.load(path)
        runtime.link(path, out / path.name)
    metrics = summarize(
        arrays,
        plan,
        np.load(data / "text.npy"),
        unit="passage" if settings.passage else "token",
        accuracy_name=settings.accuracy,
        glm=read_json(data / "glm.json") if (data / "glm.json").exists() else None,
    )

    metrics |= size_metrics(scoring.size_bytes, scoring.parameters)
    flags = {"canonical": provenance.canonical, "head_only": provenance.head_only}
    (out / "metrics.json").write_bytes(json_bytes(metrics | flags))
    (out / "windows.csv").write_bytes(_windows_table(arrays["nll"], plan))
    plan.save(out / "plan.npy")
    bounds = zip(plan.start + plan.score_from, plan.start + plan.length, strict=True)
    np.save(out / "targets.npy", np.concatenate([ids[first:end] for first, end in bounds]))
    if "reference_nll" in arrays:
        (out / "passages.json").write_bytes(json_bytes(worst(arrays, plan, ids, inputs.tokenizer.decoder())))

    measured = provenance.for_definition()
    bos_id = int(plan.prefix.max())
    measured["bos_id"] = None if bos_id == NO_PREFIX else bos_id
    measured |= {name: getattr(scoring, name) for name in _HOW_IT_RAN}
    return {
        "definition": settings.definition | measured,
        "metrics": metrics,
        "scoring": asdict(scoring),
        "head_only": provenance.head_only,
        "notes": provenance.notes + scoring.notes,
        "special_tokens_in_text": provenance.special_tokens_in_text,
    }


def _windows_table(nll: np.ndarray, plan: Plan) -> bytes:
    rows = zip(plan.scored.tolist(), (window_sums(nll, plan) / plan.scored).tolist(), strict=True)
    lines = [f"{window},{tokens},{mean:.6f}\n" for window, (tokens, mean) in enumerate(rows)]
    return "".join(["window,tokens,mean_nll\n", *lines]).encode()
