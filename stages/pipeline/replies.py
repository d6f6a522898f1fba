"""Have a model answer each prompt, and keep the ids of its replies. They are never decoded and tokenized again."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from stages.messages import NoSuchRole, UserError
from stages.models.model import Model
from stages.pipeline.jobs import MODEL_LIBRARIES, RUN_KEYS, job_for_prompts
from stages.pipeline.records import Counts, Runtime
from stages.planning.context import Context
from stages.planning.datasets import (
    dataset_of,
    label_of,
    samples_any_replies,
    samples_replies,
)
from stages.planning.stage import BOTH_ROLES, Input, Need, Stage, Step
from stages.scoring.run_options import ResolvedOptions
from stages.scoring.session import Sampling
from stages.util.files import read_json
from stages.util.keys import DERIVED
from stages.util.ragged import Ragged, RaggedWriter


@dataclass(frozen=True)
class Settings:
    replies: str
    reply_tokens: int
    seed: int
    options: ResolvedOptions = field(metadata=DERIVED)
    prompts: int | None = field(metadata=DERIVED)  # only the first so many are answered
    stop_ids: list[int] = field(metadata=DERIVED)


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
    job = job_for_prompts(settings.options, inputs.tokenize, seqlen, runtime)
    eos = read_json(inputs.specials / "specials.json")["eos"]
    sampling = Sampling(settings.seed, settings.reply_tokens, (*settings.stop_ids, *[eos] * (eos is not None)))
    job = replace(job, plan=job.plan[answered], sampling=sampling)
    sampled, facts = sample_replies(inputs.model, job, runtime.executor)
    replies = dict(zip(answered.tolist(), sampled, strict=True))
    with RaggedWriter(out / "data", prompts.values.dtype) as writer:
        for reply in (replies.get(prompt, np.empty(0)) for prompt in range(len(lengths))):
            writer.write(reply, [len(reply)])
    return facts | {"documents": len(answered), "tokens": writer.size}


def plan_step(context: Context, role: str) -> Step:
    """The reference samples the replies, or else the model. `seed` applies only in evaluation."""
    config, models = context.config, context.models
    if samples_any_replies(config, role) and not samples_replies(config, role):
        raise NoSuchRole("A mixture has no replies of its own. Run this stage for each of its sources.")
    if not samples_replies(config, role):
        raise NoSuchRole("There are no replies to sample. Set replies=sampled, on prompts or conversations.")
    prompts = Input(
        "tokenize", context.require(f"tokenize@{role}"), ("data/values.npy", "data/offsets.npy", "data/facts.json")
    )
    model, options = models.reference or models.model, models.reference_options or models.options
    if not model.can_sample(options):
        raise UserError(
            f"{model.label} cannot sample replies here: only transformers and engine=llama_cpp can. Set `reference` "
            "to a checkpoint or a GGUF file, or leave out replies=sampled."
        )
    seed, count = (config.seed, config.limit) if role == "eval" else (0, None)
    return context.new_step(
        f"replies@{role}",
        Settings("sampled", config.reply_tokens, seed, options, count, sorted(set(model.stop_ids(context.pins)))),
        [prompts, Input("specials", context.tokenizer_step(role), ("specials.json",))],
        models=[model],
        title=f"Sampling the replies of {Path(model.label).name} to {label_of(dataset_of(config, role))}",
        model=model.weights(context.pins),
    )


STAGE = Stage(
    name="replies",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("tokenize",),
    roles=BOTH_ROLES,
    per_role=True,
    applies=samples_any_replies,
    loads_model=True,
    reruns_on_force=False,  # other results rest on the same ids
    libraries=MODEL_LIBRARIES,
    keys=("reply_tokens",),
    needs={"reply_tokens": Need(samples_any_replies, "replies=sampled, on prompts or conversations")},
    also_reads=lambda _, role: ["reference", "reference_revision", *RUN_KEYS, *["seed", "limit"] * (role == "eval")],
)
