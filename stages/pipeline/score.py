"""Run the model on the protocol's windows, and keep an entry for each scored token."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from stages.models.model import Model
from stages.pipeline.jobs import MODEL_LIBRARIES, job_for, job_for_prompts
from stages.pipeline.records import Counts, Runtime, ScoreFacts
from stages.planning.context import Context
from stages.planning.stage import Stage, Step, upstream_of
from stages.scoring.run_options import ResolvedOptions
from stages.util.files import read_json
from stages.util.keys import DERIVED


@dataclass(frozen=True)
class Settings:
    options: ResolvedOptions = field(metadata=DERIVED)  # a definition takes them from the facts of the run
    keep_correct: bool = field(metadata=DERIVED)  # whether to record if each token was the first choice


@dataclass(frozen=True)
class Inputs:
    model: Model
    chunk: Path
    reference: Path
    exported: Model | None = None  # a reference file, which holds the states


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    from stages.scoring.scorer import score

    job = replace(job_for(settings.options, inputs.chunk, runtime), accuracy=settings.keep_correct)
    reference = read_json(inputs.reference / "data/facts.json") or None
    if reference:
        file = inputs.exported and inputs.exported.exported
        job = replace(job, reference=file.path if file else inputs.reference / "data")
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


def plan_step(context: Context, role: str) -> Step:
    context.require("chunk@eval")
    models, weights = context.models, context.models.model.weights(context.pins)
    # With a reference the first choices are kept anyway, so asking for accuracy must not change the key.
    settings = Settings(models.options, bool(context.config.protocol.accuracy) or models.reference is not None)
    if _is_its_own_reference(context):
        context.hints.append(
            f"{models.model.label} is compared with itself, run in the same way, so its KL divergence is 0. For "
            "a dtype's noise floor, give the reference another, as in dtype=bfloat16 reference_dtype=float32."
        )
    title = f"Scoring {Path(models.model_name()).name} on {context.eval_label}"
    exported = {"exported": models.required_reference.weights(context.pins)} if models.reference_file else {}
    return context.new_step("score", settings, (), models=[models.model], title=title, model=weights, **exported)


def _is_its_own_reference(context: Context) -> bool:
    models, key = context.models, context.models.model.weights(context.pins).key
    theirs = models.reference and models.reference.weights(context.pins).key
    return bool(key) and (key, models.options) == (theirs, models.reference_options)


def _try_before_the_reference(context: Context, step: Step) -> None:
    """Start the model once before its reference runs, so that a bad model is refused before hours of work."""
    reference, windows, outputs = step.input("reference").step, step.input("chunk"), context.outputs
    if not reference.models or step.is_awaiting:
        return
    unsampled = [one for one in upstream_of([step], "replies") if not outputs.find(one, ())]
    key = outputs.key(unsampled[0] if unsampled else reference)
    if not unsampled and (key in context.tried or outputs.find(reference, ())):
        return
    if not _is_its_own_reference(context):
        ids = outputs.open_input(unsampled[0].input("tokenize") if unsampled else windows)
        outputs.call(step.models[0], try_model, step.settings, step.models[0], ids, windows.step.settings.seqlen)
    context.tried.add(key)


STAGE = Stage(
    name="score",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("reference",),
    loads_model=True,
    libraries=MODEL_LIBRARIES,
    keys=("kv_cache", "ubatch", "protocol.accuracy"),
    check=_try_before_the_reference,
)
