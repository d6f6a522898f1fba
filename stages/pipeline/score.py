"""Run the model on the protocol's windows, and keep an entry for each scored token."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from stages.models.model import Model
from stages.pipeline.records import DERIVED, Counts, Runtime, ScoreFacts, TokenFacts
from stages.scoring.run_options import ResolvedOptions
from stages.scoring.session import Job
from stages.util.files import read_json
from stages.util.ragged import Ragged
from stages.windows.plan import Plan

LIBRARIES = ("llama-cpp-python", "peft", "torch", "transformers")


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


def try_model(settings: Settings, model: Model, folder: Path, seqlen: int, runtime: Runtime) -> None:
    """Start the model and stop it again. `folder` holds the chunks or, if replies are not sampled yet, the prompts."""
    from stages.scoring import scorer

    if (folder / "data/plan.npy").exists():
        job = job_for(settings.options, folder, runtime)
    else:
        job = job_for_prompts(settings.options, folder, seqlen, runtime)
    scorer.try_model(model, job, runtime.executor)


def job_for(options: ResolvedOptions, chunk: Path, runtime: Runtime) -> Job:
    return _job(options, chunk, Plan.open(chunk / "data/plan.npy"), TokenFacts.load(chunk).seqlen, runtime)


def job_for_prompts(options: ResolvedOptions, tokenize: Path, seqlen: int, runtime: Runtime) -> Job:
    """A window for each document."""
    ids = Ragged.open(tokenize / "data")
    return _job(options, tokenize, Plan.of(ids.offsets[:-1], np.minimum(ids.lengths, seqlen)), seqlen, runtime)


def _job(options: ResolvedOptions, folder: Path, plan: Plan, seqlen: int, runtime: Runtime) -> Job:
    facts, ids = TokenFacts.load(folder), Ragged.open(folder / "data")
    how = (runtime.device, runtime.batch_size, runtime.max_memory)
    return Job(ids, plan, seqlen, facts.vocab_size, options, *how, has_choices=facts.has_choices, title=runtime.title)
