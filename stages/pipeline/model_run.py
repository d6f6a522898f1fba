"""What the two stages that run a model share."""

from pathlib import Path

from stages.pipeline.records import TokenFacts
from stages.pipeline.runtime import Runtime
from stages.ragged import Ragged
from stages.run_options import ResolvedOptions
from stages.scoring.session import Job
from stages.windows.plan import Plan

MODEL_LIBRARIES = ("llama-cpp-python", "peft", "torch", "transformers")


def job_for(options: ResolvedOptions, chunk: Path, runtime: Runtime) -> Job:
    facts, ids, plan = TokenFacts.load(chunk), Ragged.open(chunk / "data"), Plan.open(chunk / "data/plan.npy")
    return Job(ids, plan, facts.seqlen, facts.vocab_size, options, runtime.device, runtime.batch_size)
