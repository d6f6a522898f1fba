"""Run one backward pass over the calibration samples, and keep how much each row and column of each matrix matters."""

from dataclasses import dataclass
from pathlib import Path

from stages.messages import UserError
from stages.models.model import Model
from stages.pipeline import sample
from stages.pipeline.jobs import MODEL_LIBRARIES, in_torch, job_for_samples
from stages.pipeline.records import Counts, Runtime
from stages.planning.context import Context
from stages.planning.datasets import label_of
from stages.planning.stage import Input, Stage, Step
from stages.scoring.run_options import ResolvedOptions
from stages.util.files import read_json

_KEYS = ("reference", "reference_revision", "dtype", "reference_dtype", "device", "batch_size", "max_memory")


@dataclass(frozen=True)
class Settings:
    options: ResolvedOptions


@dataclass(frozen=True)
class Inputs:
    model: Model
    sample: Path
    specials: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    from stages.tensors.importance import measure_importance

    vocab_size = read_json(inputs.specials / "specials.json")["vocab_size"]
    job = job_for_samples(settings.options, inputs.sample, vocab_size, runtime)
    importance, facts = measure_importance(inputs.model, job, runtime.executor)
    importance.save(out)
    return {"tokens": importance.samples["tokens"], "transformers_version": facts["transformers_version"]}


def original_of(context: Context) -> Model:
    return context.models.reference or context.models.model


def plan_step(context: Context, role: str) -> Step:
    """The reference runs, or else the model."""
    samples = Input("sample", context.require("sample"), ("input_ids.npy",))
    model, options = original_of(context), context.models.reference_options or context.models.options
    if not model.has_readable_weights:
        raise UserError(f"The weights of {model.label} cannot be read. Name the original checkpoint.")
    return context.new_step(
        "importance",
        Settings(in_torch(options, context.config.trust_remote_code)),
        [samples, Input("specials", context.tokenizer_step(role), ("specials.json",))],
        models=[model],
        title=f"Measuring the weights of {Path(model.label).name} on {label_of(context.config.dataset)}",
        model=model.weights(context.pins),
    )


STAGE = Stage(
    name="importance",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("sample",),
    roles=("train",),
    loads_model=True,
    libraries=MODEL_LIBRARIES,
    also_reads=lambda config, role: _KEYS,
    ignores=sample.STAGE.ignores,
)
