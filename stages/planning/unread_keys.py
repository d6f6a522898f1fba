"""Finds the keys that a request would not read, so that it refuses them and does not ignore them."""

from collections.abc import Iterator

from stages.config.overrides import Overrides
from stages.config.schema import KEYS, Config
from stages.messages import UserError
from stages.planning.context import Context
from stages.planning.models import Models
from stages.planning.stage import Reasons, Stage, Step, all_stages, upstream_of
from stages.scoring.run_options import ONLY_FOR_THE_MODEL

_PURPOSES = {"train": "calibration and training", "eval": "evaluation"}
_INSTEAD = {
    "dataset.split": "dataset.eval_split",
    "dataset.eval_split": "dataset.split",
    "dataset.train_rows": "dataset.eval_rows",
    "dataset.eval_rows": "dataset.train_rows",
    "nsamples": "limit or budget",
    "limit": "nsamples",
    "budget": "nsamples",
    "sample_seqlen": "seqlen",
}


def why_unread(key: str, config: Config, stage: Stage) -> str | None:
    """Why a request for this stage does not read the key's value, if it does not. A default value is always obeyed."""
    name, roles, rules = key.replace("eval_dataset.", "dataset."), stage.roles_for(config), KEYS[key].rules
    if not is_set(config, key):
        return None
    if key == "role":
        return None if config.role in roles else f"{stage.name} belongs to the {roles[0]} branch"
    if reason := dict(stage.ignores(config)).get(key):
        return reason
    if any(key in one.also_reads(config, role) for one, role in stage.work(config)):
        return None
    if key.startswith("eval_dataset"):
        roles = [role for role in roles if role == "eval"]
    if not (roles := [role for role in roles if rules.role in (None, role)]):
        instead = f"; you may mean {key.removesuffix(name)}{_INSTEAD[name]}" if name in _INSTEAD else ""
        return f"it is for {_PURPOSES[rules.role or 'eval']}{instead}"
    readers = [one for one in all_stages().values() if name in one.keys]
    if readers and set(readers).isdisjoint(stage.chain()):
        return f"it is first read by {readers[-1].name}, which this request does not run"
    for need in (one.needs[name] for one in all_stages().values() if name in one.needs):
        if not any(need.holds(config, role) for role in roles):
            return f"it needs {need.what}"
    return None


def is_set(config: Config, key: str) -> bool:
    return config.value(key) not in (None, KEYS[key].default)


def refuse(stage: Stage, given: Overrides, reasons: Reasons) -> None:
    """Refuse the first of the `given` keys that has a reason. Keys in params.yaml serve all stages, and are exempt."""
    keys = _keys_in(given)
    for key, reason in reasons if keys else ():
        if key in keys or given.get(key) is not None:
            advice = "Leave it out, or set it in params.yaml, which serves all stages."
            raise UserError(f"{stage.name} would ignore {key}: {reason}. {advice}")


def by_settings(given: Overrides, models: Models, stage: Stage) -> Iterator[tuple[str, str]]:
    config = models.config
    roles = stage.roles_for(config)
    for key in _keys_in(given):
        if key in ("reference", "reference_revision") and roles == ["train"] and models.borrows_tokenizer:
            continue
        if reason := why_unread(key, config, stage):
            yield key, reason
        if key == "dataset":  # the project's conf/config.yaml may name another dataset for evaluation
            is_overridden = config.dataset.name != config.eval_dataset.name and "eval_dataset" not in given
            is_overridden &= not config.recipe and not any(one.startswith("eval_dataset.") for one in given)
        else:
            is_overridden = key.startswith("dataset.") and config.value(key) != config.value(f"eval_{key}")
            is_overridden &= KEYS[key].rules.role == "eval" or not {"dataset", "dataset.path"} & given.keys()
        if roles == ["eval"] and is_overridden:
            yield key, f"it evaluates on eval_dataset={config.eval_dataset.name}; you may mean eval_{key}"


def by_models(models: Models) -> Iterator[tuple[str, str]]:
    """The keys that neither the model nor its reference reads."""
    config, reasons = models.config, models.model.unread_keys(models.options)
    if models.reference and models.reference_options:
        theirs = {*models.reference.unread_keys(models.reference_options), *ONLY_FOR_THE_MODEL}
        reasons = {key: reason for key, reason in reasons.items() if key in theirs}
    if config.device == "auto":
        reasons.setdefault("max_memory", "device=auto fills every device")
    if config.batch_size == 1:
        reasons.pop("batch_size", None)
    yield from ((key, reason) for key, reason in reasons.items() if is_set(config, key))
    for key, model in (("revision", models.model), ("reference_revision", models.reference)):
        if config.value(key) not in (None, "main") and model and not model.in_memory and not model.commit:
            yield key, f"{model.label} is not on the hub"


def by_inputs(context: Context, steps: list[Step]) -> Iterator[tuple[str, str]]:
    """The keys that do not apply to what the steps read. The dataset is read if needed, but no model runs."""
    earlier = [step for step in upstream_of(steps) if not step.is_awaiting]
    for stage in dict.fromkeys(step.stage for step in earlier):
        yield from stage.unread(context, [step for step in earlier if step.stage is stage])


def _keys_in(given: Overrides) -> list[str]:
    """The schema's keys that were given. An entry of a mapping, such as `tags.bits`, counts as `tags`."""
    keys = (key if key in KEYS else key.partition(".")[0] for key, value in given.items() if value is not None)
    return list(dict.fromkeys(keys))
