"""Have a model answer each prompt, and keep the ids of its replies. They are never decoded and tokenized again."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from stages.messages import UserError
from stages.models.model import Model
from stages.pipeline import score
from stages.pipeline.records import DERIVED, Counts, Runtime
from stages.scoring.run_options import ResolvedOptions
from stages.scoring.session import Sampling
from stages.util.files import read_json
from stages.util.ragged import Ragged, RaggedWriter

LIBRARIES = score.LIBRARIES


@dataclass(frozen=True)
class Settings:
    replies: str
    reply_tokens: int
    seed: int
    options: ResolvedOptions = field(metadata=DERIVED)
    prompts: int | None = field(metadata=DERIVED)  # only the first so many are answered


@dataclass(frozen=True)
class Inputs:
    model: Model
    tokenize: Path  # each document is a prompt
    specials: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    from stages.scoring.scorer import sample_replies

    prompts = Ragged.open(inputs.tokenize / "data")
    lengths = prompts.lengths[: settings.prompts]
    seqlen = min(int(lengths.max()) + settings.reply_tokens, inputs.model.context or 2**31)
    if not len(answered := np.flatnonzero(lengths < seqlen)):
        raise UserError(f"Every prompt fills the model's context of {seqlen:,} tokens, so none can be answered.")
    job = score.job_for_prompts(settings.options, inputs.tokenize, seqlen, runtime)
    eos = read_json(inputs.specials / "specials.json")["eos"]
    sampling = Sampling(settings.seed, settings.reply_tokens, () if eos is None else (eos,))
    job = replace(job, plan=job.plan[answered], sampling=sampling)
    sampled, facts = sample_replies(inputs.model, job, runtime.executor)
    replies = dict(zip(answered.tolist(), sampled, strict=True))
    with RaggedWriter(out / "data", prompts.values.dtype) as writer:
        for reply in (replies.get(prompt, np.empty(0)) for prompt in range(len(lengths))):
            writer.write(reply, [len(reply)])
    return facts | {"documents": len(answered), "tokens": writer.size}
