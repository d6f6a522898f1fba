"""Refuses a configuration at once if a value breaks its key's rules, or if two values cannot go together."""

from stages.config.schema import GROUPS, KEYS, Config, Dataset
from stages.messages import UserError
from stages.result.labels import check_tags
from stages.windows.sampler_names import SPLIT_SAMPLERS

_READ_BY_A_MIXTURE = ("name", "source", "sources", "split", "eval_split")
_REQUIRED = {"files": ("path", "a file, a folder or a glob"), "hub": ("id", "such as Salesforce/wikitext")}


def validate(config: Config) -> None:
    for name, key in KEYS.items():
        if name not in GROUPS:
            key.rules.check(name, config.value(name))
    _check_dataset("dataset", config.dataset)
    _check_dataset("eval_dataset", config.eval_dataset)
    _check_sampler(config.dataset)
    check_tags(config.tags or {})
    if config.name is not None and not config.name.strip():
        raise UserError("name is empty. Give one, or leave it out.")
    if config.protocol.windows == "replies" and config.protocol.documents != "rows":
        raise UserError("protocol.windows=replies needs protocol.documents=rows. Start from protocol=chat.")
    if config.protocol.passage and config.protocol.windows != "passages":
        raise UserError("protocol.passage needs protocol.windows=passages. Start from protocol=lambada.")


def check_source_is_named(group: str, dataset: Dataset) -> None:
    """Apart from `validate`, since `--cfg` may show a dataset that is not complete yet."""
    if dataset.source in _REQUIRED:
        name, advice = _REQUIRED[dataset.source]
        if not getattr(dataset, name):
            raise UserError(f"{group}={dataset.source} needs {group}.{name}: {advice}.")


def _check_sampler(dataset: Dataset) -> None:
    if dataset.validation_samples and dataset.sampler not in SPLIT_SAMPLERS:
        raise UserError(f"dataset.validation_samples needs dataset.sampler to be one of {', '.join(SPLIT_SAMPLERS)}.")
    if dataset.sampler == "characters" and (dataset.documents in ("rows", "articles") or dataset.encoding == "text8"):
        raise UserError("dataset.sampler=characters needs the rows joined into one text, and the model's tokenizer.")


def _check_dataset(group: str, dataset: Dataset) -> None:
    for name, value in vars(dataset).items():
        key = KEYS[f"{group}.{name}"]
        if value == key.default:
            continue
        if key.rules.sources and dataset.source not in key.rules.sources:
            choices = " or ".join(f"{group}={source}" for source in key.rules.sources)
            raise UserError(f"{group}={dataset.name} never reads {group}.{name}. Leave it out, or set {choices}.")
        if dataset.source == "mixture" and name not in _READ_BY_A_MIXTURE:
            raise UserError(f"A mixture never reads {group}.{name}. Set {name} for each entry of {group}.sources.")
