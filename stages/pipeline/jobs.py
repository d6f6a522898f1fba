"""What the stages that load a model share: the job that each gives its model, and the keys of how a model runs."""

from pathlib import Path

import numpy as np

from stages.pipeline.records import Runtime, TokenFacts
from stages.scoring.run_options import ResolvedOptions
from stages.scoring.session import Job
from stages.util.ragged import Ragged
from stages.windows.plan import Plan
from stages.windows.samplers import unpadded

MODEL_LIBRARIES = ("peft", "torch", "transformers")
RUN_KEYS = (
    "dtype",
    "reference_dtype",
    "logits",
    "engine",
    "device",
    "batch_size",
    "max_memory",
    "gpu_layers",
    "cpu_moe",
)


def in_torch(options: ResolvedOptions, trust_remote_code: bool) -> ResolvedOptions:
    """The options of a backward pass, for which a GGUF file is unpacked."""
    engine = options.engine and "transformers"
    return ResolvedOptions(engine=engine, dtype=options.dtype or "float32", trust_remote_code=trust_remote_code)


def job_for(options: ResolvedOptions, chunk: Path, runtime: Runtime) -> Job:
    return _job(options, chunk, Plan.open(chunk / "data/plan.npy"), TokenFacts.load(chunk).seqlen, runtime)


def job_for_prompts(options: ResolvedOptions, tokenize: Path, seqlen: int, runtime: Runtime) -> Job:
    """A window for each document."""
    ids = Ragged.open(tokenize / "data")
    return _job(options, tokenize, Plan.of(ids.offsets[:-1], np.minimum(ids.lengths, seqlen)), seqlen, runtime)


def job_for_samples(options: ResolvedOptions, sample: Path, vocab_size: int, runtime: Runtime) -> Job:
    """A window for each calibration sample. A window's last token is no input, so each gets one more."""
    ids = Ragged.of(np.append(row, row[-1]) for row in unpadded(np.load(sample / "input_ids.npy")) if len(row))
    plan = Plan.of(ids.offsets[:-1], ids.lengths)
    return _job_of(options, ids, plan, int(plan.scored.max()), TokenFacts(vocab_size), runtime)


def _job(options: ResolvedOptions, folder: Path, plan: Plan, seqlen: int, runtime: Runtime) -> Job:
    return _job_of(options, Ragged.open(folder / "data"), plan, seqlen, TokenFacts.load(folder), runtime)


def _job_of(options: ResolvedOptions, ids: Ragged, plan: Plan, seqlen: int, facts: TokenFacts, runtime: Runtime) -> Job:
    how = (runtime.device, runtime.batch_size, runtime.max_memory, runtime.gpu_layers, runtime.cpu_moe)
    return Job(ids, plan, seqlen, facts.vocab_size, options, *how, has_choices=facts.has_choices, title=runtime.title)
