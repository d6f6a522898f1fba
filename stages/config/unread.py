"""Finds the keys that a request would not read, so that it refuses them and does not ignore them."""

from collections.abc import Callable

from stages.config import stage_settings
from stages.config.schema import KEYS, Config
from stages.config.splits import dataset_of
from stages.corpus.sources import OWN_DATA
from stages.keys import STAGE_ORDER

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
# Keys that are read only beside other values: a test of the configuration for one role, and what the key needs.
_NEEDS: dict[str, tuple[Callable[[Config, str], object], str]] = {
    "stride": (
        lambda config, role: (config.protocol.stride is not None) == (role == "eval"),
        "a protocol that overlaps, such as protocol=sliding, or else training chunks",
    ),
    "protocol.stride": (
        lambda config, _: config.protocol.windows in ("sliding", "overlapping"),
        "windows that overlap, as under protocol=sliding",
    ),
    "tokenizer_json": (
        lambda config, role: stage_settings.for_tokenizer(config, role).tokenizer_json,
        "slow_tokenizer=false",
    ),
    "no_legacy": (lambda config, role: stage_settings.for_tokenizer(config, role).no_legacy, "slow_tokenizer=true"),
    "reference_revision": (lambda config, _: config.reference, "a reference"),
    "dataset.separator": (
        lambda config, role: (
            stage_settings.for_detokenize(config, role).separator or not dataset_of(config, role).separator
        ),
        "rows that are joined, but here they are kept apart",
    ),
    "dataset.detokenize_by": (lambda config, role: dataset_of(config, role).detokenizer, "dataset.detokenizer"),
    "dataset.documents": (
        lambda config, role: role == "train" or config.protocol.documents in (None, config.eval_dataset.documents),
        "a protocol that has no documents of its own; protocol.documents changes those",
    ),
    **dict.fromkeys(
        ("dataset.eval_draws", "dataset.eval_windows"),
        (lambda config, _: not config.protocol.documents, "a protocol that has no documents of its own, such as gptq"),
    ),
}


def roles_of(stage: str, role: str | None) -> list[str]:
    """The branches that a request for this stage makes."""
    if stage == "report" or STAGE_ORDER.index(stage) <= STAGE_ORDER.index("chunk"):
        return [role] if role else ["train", "eval"]
    return ["train" if stage == "sample" else "eval"]


def why_unread(key: str, config: Config, stage: str) -> str | None:
    """Why a request for this stage does not read the key's value, if it does not. A default value is always obeyed."""
    name, roles, rules = key.replace("eval_dataset.", "dataset."), roles_of(stage, config.role), KEYS[key].rules
    if config.value(key) in (None, KEYS[key].default):
        return None
    if key == "role":
        return None if config.role in roles else f"{stage} belongs to the {roles[0]} branch"
    if key.startswith("eval_dataset"):
        roles = [role for role in roles if role == "eval"]
    if key == "dataset.eval_split" and roles == ["train"] and dataset_of(config, "train").source in OWN_DATA:
        return None  # it decides which rows are held out of training
    if not (roles := [role for role in roles if rules.role in (None, role)]):
        instead = f"; you may mean {key.removesuffix(name)}{_INSTEAD[name]}" if name in _INSTEAD else ""
        return f"it is for {_PURPOSES[rules.role or 'eval']}{instead}"
    if STAGE_ORDER.index(rules.stage) > STAGE_ORDER.index(stage):
        return f"it is first read by {rules.stage}, a later stage"
    if stage == "sample" and (key in ("pad_id", "pad_to") or (key == "stride" and config.dataset.sampler != "chunks")):
        return "it is for the chunks that a model is trained on"
    if name in _NEEDS and not any(_NEEDS[name][0](config, role) for role in roles):
        return f"it needs {_NEEDS[name][1]}"
    return None
