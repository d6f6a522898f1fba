"""Checks a stage's steps, makes them, and describes their outputs."""

from importlib import import_module
from typing import Any

from stages.config.overrides import Overrides
from stages.models.model import WEIGHTS_HASH, hash_weights
from stages.planning import exported, unread_keys, vocabulary
from stages.planning.context import Context
from stages.planning.stage import Step, stage_named, upstream_of
from stages.run.runner import Runner
from stages.scoring.reference_file import is_reference_file
from stages.util.executor import in_background
from stages.util.libraries import library_version
from stages.util.worker import Process, process_for, run_in

LARGE_WEIGHTS = 1 << 28  # bytes; fewer are hashed in a moment


def checked_steps(context: Context, name: str, given: Overrides) -> list[Step]:
    """The steps of a stage, or the one of this name, once everything that can refuse them has been asked.

    Skipped steps are left out, unless all are skipped. A key of `given` is refused if it would be ignored.
    """
    stage, config = stage_named(name), context.config
    runs_models = any(one.loads_model for one, _ in stage.work(config))
    if runs_models:
        _prepare_to_score(context)
    if stage.roles_for(config) == ["eval"] and is_reference_file(config.reference):
        given = exported.without_decided_keys(context.models, given)
    unread_keys.refuse(stage, given, unread_keys.by_settings(given, context.models, stage))
    if runs_models:
        unread_keys.refuse(stage, given, unread_keys.by_models(context.models))
    roles = reversed(stage.roles_for(config))
    names = [f"{name}@{role}" for role in roles] if stage.per_role and "@" not in name else [name]
    steps = list(map(context.step, names))
    if not (possible := [step for step in steps if not step.skip_reason]):
        return steps
    _overlap_first_steps(context, possible[0])
    unread_keys.refuse(stage, given, unread_keys.by_inputs(context, possible))
    earlier = upstream_of(possible)
    for model in {id(model): model for step in earlier for model in step.models}.values():
        vocabulary.check(context, model)
    for step in earlier:
        step.stage.check(context, step)
    return possible


def make_steps(context: Context, runner: Runner, steps: list[Step], forced: set[str] | None = None) -> None:
    """Find or compute each step, and collect the warnings about it.

    With `forced`, a step and the model runs before it are computed again, unless their keys are in that set. Their keys
    are added to it.
    """
    for step in steps:
        model_runs = [one for one in step.upstream() if one.models and one.stage.reruns_on_force]
        for again in dict.fromkeys([*model_runs, step]):
            if forced is not None and runner.key(again) not in forced:
                runner.replace(again)
                forced.add(runner.key(again))
        runner.result(step, paths=())
    for step in upstream_of(steps):
        step.stage.review(context, step)
        if step.models:
            _warn_of_another_transformers(context, step)


def output_of(context: Context, runner: Runner, step: Step, *, is_private: bool = False) -> dict[str, Any]:
    """The fields of an `Output`. A result in it is kept if it is named, cached or a server's."""
    folder, stored, evaluation = runner.folder(step), runner.result(step), None
    for scored in upstream_of([step]):
        if scored.stage.labels:
            labels, is_cached = scored.stage.labels(context), runner.is_cacheable(scored) and not is_private
            is_kept = is_cached or labels["is_named"] or context.models.model.is_server
            evaluation = {
                "folder": str(runner.folder(scored)),
                "labels": labels,
                "is_cached": is_cached,
                "is_kept": is_kept,
            }
    return {
        "step": step.name,
        "path": str(folder),
        "files": stored.listing,
        "record": str(stored.record.path),
        "counts": stored.counts,
        "summary": [] if step.skip_reason else list(step.stage.summary(step, stored.counts)),
        "warnings": [*stored.counts.get("notes", []), *context.warnings, *context.hints],
        "evaluation": evaluation,
    }


def _warn_of_another_transformers(context: Context, step: Step) -> None:
    """The arithmetic of a cached run may differ from that of the installed version."""
    installed = library_version("transformers")
    if (version := context.outputs.result(step, ()).counts.get("transformers_version")) not in (None, installed):
        context.hints.append(
            f"The cached run of {step.models[0].label} was made under transformers {version}, and {installed} is "
            "installed. --force, or force=True, runs it again."
        )


def _prepare_to_score(context: Context) -> None:
    """Hash large new weights in the background while torch, which scoring them will need, is imported."""
    context.pins.will_score = True
    models = [context.models.reference, context.models.model]
    paths = [path for model in models if model for path in model.local_files()]
    new = [path for path in paths if not context.outputs.stores[-1].digests.is_cached(path, WEIGHTS_HASH)]
    if sum(path.stat().st_size for path in new) >= LARGE_WEIGHTS:
        with in_background() as start:
            start(hash_weights, new, context.pins)
            run_in(Process.WITH_TORCH, _import_torch)


def _import_torch() -> None:
    import_module("stages.models.pytorch.session")
    import_module("transformers.modeling_utils")


def _overlap_first_steps(context: Context, step: Step) -> None:
    """Make a step that has no inputs while a worker process makes another, as when a corpus waits for no tokenizer."""
    first = [one for one in upstream_of([step]) if not one.inputs and not one.is_awaiting]
    in_worker = [one for one in first if process_for(*(external.value for external in one.externals.values()))]
    if len(first) > 1 and in_worker and not context.outputs.find(in_worker[-1], ()):
        with in_background() as start:
            start(context.outputs.result, in_worker[-1], ())
            context.outputs.result(next(one for one in first if one is not in_worker[-1]), ())
