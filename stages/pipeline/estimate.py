"""Run the reference on the protocol's windows, and estimate the KL divergence that each tensor of a model causes."""

import json
from dataclasses import dataclass
from pathlib import Path

from stages.config.schema import Config
from stages.messages import UserError
from stages.models.model import WEIGHTS_HASH, Model
from stages.pipeline.jobs import MODEL_LIBRARIES, RUN_KEYS, in_torch, job_for
from stages.pipeline.records import Counts, Runtime
from stages.planning.context import Context
from stages.planning.datasets import (
    label_of,
)
from stages.planning.stage import Input, Reasons, Stage, Step
from stages.scoring.run_options import ResolvedOptions
from stages.util.external import External
from stages.util.worker import Process


@dataclass(frozen=True)
class Settings:
    options: ResolvedOptions  # the reference's, since only the reference runs


@dataclass(frozen=True)
class ModelPair:
    model: Model
    reference: Model

    @property
    def process(self) -> Process:
        """Both are loaded in one process, which is the caller's if either is in memory."""
        return min(self.model.process, self.reference.process)


@dataclass(frozen=True)
class Inputs:
    model: ModelPair
    chunk: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    from stages.tensors.measure import measure

    job = job_for(settings.options, inputs.chunk, runtime)
    found = measure(inputs.model.model, inputs.model.reference, job, runtime.executor)
    (out / "estimates.json").write_text(json.dumps(found))  # keys keep their order, which is that of the columns
    return {"tokens": found["tokens_scored"]}


def plan_step(context: Context, role: str) -> Step:
    files = tuple(f"data/{name}" for name in ("values.npy", "offsets.npy", "facts.json", "plan.npy"))
    windows = Input("chunk", context.require("chunk@eval"), files)
    model, reference = context.models.model, context.models.reference
    options = context.models.resolve_reference(dtype_from=None)  # the model never runs, so its dtype does not matter
    if reference is None or options is None:
        raise UserError("sensitivity compares a model with its original. Name that with reference=.")
    if unreadable := [one.label for one in (model, reference) if not one.has_readable_weights]:
        raise UserError(f"The weights of {unreadable[0]} cannot be read. Take a checkpoint or a GGUF file.")
    pair = ModelPair(model, reference)
    weights = [] if pair.process is Process.CALLER else [one.weights(context.pins) for one in (model, reference)]
    hashes = {path: digest for one in weights for path, digest in one.files.items()}
    return context.new_step(
        "estimate",
        Settings(in_torch(options, context.config.trust_remote_code)),
        [windows],
        models=[model, reference],
        title=f"Estimating the tensors of {Path(model.label).name} on {label_of(context.config.eval_dataset)}",
        model=External(pair, [one.key for one in weights] or None, hashes, WEIGHTS_HASH),
    )


def ignores(config: Config) -> Reasons:
    reason = "only the reference runs, in torch and with its logits in float32"
    return [(key, reason) for key in ("engine", "logits", "gpu_layers", "cpu_moe")]


STAGE = Stage(
    name="estimate",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("chunk",),
    loads_model=True,
    libraries=MODEL_LIBRARIES,
    keys=RUN_KEYS,
    ignores=ignores,
)
