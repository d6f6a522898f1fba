"""Which dataset and split each role reads, where its files are, and what a mixture's sources are."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from stages.config.overrides import Overrides, from_python
from stages.config.schema import Config, Dataset, are_sampled, check_source_is_named
from stages.corpus import sources
from stages.corpus.harness import PUBLISHED_QUESTIONS
from stages.messages import NoSuchRole, UserError
from stages.planning.given import Made
from stages.scoring.reference_file import is_reference_file
from stages.util.external import Pins
from stages.windows.samplers import shares

FORMS = (
    "'dataset.sources={wikitext2:1,c4:3}' or 'dataset.sources=[{name:files,path:a.txt,weight:1},{name:c4,weight:3}]'"
)


@dataclass(frozen=True)
class RoleData:
    """The rows of one role, train or eval."""

    dataset: Dataset
    split: str  # the one that is really read
    located: sources.Located
    warnings: list[str]
    awaited: str | None = None  # the path, if a stage of the user's has yet to make the files


def find_data(config: Config, role: str, made: Made, pins: Pins) -> RoleData:
    """Raises `NoSuchRole` if the dataset cannot serve the role."""
    dataset = dataset_of(config, role)
    if role == "eval" and is_reference_file(config.reference):
        raise NoSuchRole("The reference file brings its own text, which is tokenized already.")
    if role == "train" and dataset.split is None:
        raise NoSuchRole(f"{dataset.name} is for evaluation only. Calibrate on another, and set eval_dataset to it.")
    if role == "eval" and dataset.eval_split is None:
        raise NoSuchRole(f"{dataset.name} is for calibration only. To evaluate, add eval_dataset=wikitext2.")
    if dataset.source == "mixture":
        raise NoSuchRole("A mixture has no rows of its own. Run this stage for each of its sources.")
    check_source_is_named("dataset" if dataset == config.dataset else "eval_dataset", dataset)
    _check_rows_suit_the_request(config, role)
    rows_are = _kind_of_rows(config, role)
    if path := made.awaits(dataset.path or dataset.include_path):
        key = {"awaited": asdict(_query(dataset, str(dataset.split))), "eval_split": dataset.eval_split}
        split = dataset.split if role == "train" else dataset.eval_split
        return RoleData(dataset, str(split), sources.Located(key | {"rows_are": rows_are}, {}, []), [], path)

    split = _train_split(dataset, pins) if role == "train" else _eval_split(dataset, pins)
    query = replace(_query(dataset, split), domain=dataset.domain if role == "eval" else None, rows_are=rows_are)
    located = sources.locate(query, pins)
    pins.watch(located.watched)
    warnings = list(located.warnings)
    if split == "train-rest" and dataset.split == "train":
        share = "about" if "by_content" in located.key.get("hold_out", {}) else "a seeded"
        warnings.append(
            f"{label_of(dataset)} has no split to evaluate on, so {share} {dataset.validation_share:.2%} of its rows, "
            "and at least one, is held out for that. To train or calibrate on all of them, set dataset.eval_split=null."
        )
    return RoleData(dataset, split, located, warnings)


def _check_rows_suit_the_request(config: Config, role: str) -> None:
    dataset, has_choices = dataset_of(config, role), config.protocol.windows == "choices"
    if role == "train" and (dataset.source == "task" or (has_choices and dataset == config.eval_dataset)):
        raise NoSuchRole(f"The questions of {label_of(dataset)} are for evaluation only. Calibrate on another dataset.")
    if role == "eval" and dataset.source == "task" and not has_choices:
        raise UserError(f"{label_of(dataset)} is a task, so it needs protocol=choices. Leave protocol out.")
    if role == "eval" and has_choices and dataset.source not in (*sources.OWN_DATA, "task"):
        raise UserError(
            f"{label_of(dataset)} has no questions, so it cannot take protocol=choices. Leave protocol out."
        )
    if role == "eval" and samples_replies(config, role):
        if config.protocol.windows != "replies":
            raise UserError(f"replies=sampled needs protocol=chat, and not {config.protocol.name}. Leave protocol out.")
        if (config.bos or config.protocol.bos) != "tokenizer":
            raise UserError("A sampled reply is scored after the very prompt that it answered. Leave bos out.")
    if role == "train" and samples_replies(config, role) and dataset.sampler == "characters":
        raise UserError("dataset.sampler=characters draws from text, but sampled replies are ids.")


def _kind_of_rows(config: Config, role: str) -> str | None:
    """`questions` or `prompts`, where the request says what the rows are."""
    if role == "eval" and config.protocol.windows == "choices":
        return "questions"
    return "prompts" if samples_replies(config, role) else None


def samples_replies(config: Config, role: str) -> bool:
    return are_sampled(config.replies, dataset_of(config, role).source)


def samples_any_replies(config: Config, role: str) -> bool:
    """Whether this role's replies are sampled, or those of a source of its mixture."""
    dataset = dataset_of(config, role)
    return are_sampled(config.replies, dataset.source, dataset.sources)


def evaluates_a_mixture(config: Config) -> bool:
    dataset = config.eval_dataset
    return dataset.source == "mixture" and dataset.eval_split is not None and not is_reference_file(config.reference)


def dataset_of(config: Config, role: str) -> Dataset:
    return config.dataset if role == "train" else config.eval_dataset


def label_of(dataset: Dataset) -> str:
    """What a result calls the dataset."""
    if dataset.name == "hub":
        return ":".join(filter(None, [dataset.id, dataset.subset]))
    if dataset.source == "task" and dataset.name in ("task", *PUBLISHED_QUESTIONS):
        return str(dataset.task)
    if dataset.name == "files":
        return Path(os.path.abspath(dataset.path or "")).name
    return dataset.name


def existing_splits(dataset: Dataset, pins: Pins) -> list[str]:
    """Which of train, validation and test the dataset has, without holding rows out."""
    check_source_is_named("dataset", dataset)
    query = _query(dataset, "train")
    existing = [split for split in sources.splits(query, pins) if split in ("train", "validation", "test")]
    if dataset.source == "files" and existing:  # the others' splits are fixed, or pinned with their commit
        pins.watch(sources.locate(replace(query, split=existing[0]), pins).watched)
    return existing


def _eval_split(dataset: Dataset, pins: Pins) -> str:
    """The split to evaluate on. The name `eval` means test, else validation, else held-out rows."""
    if dataset.eval_split != "eval":
        return str(dataset.eval_split)
    query = _query(dataset, "eval")
    existing = sources.splits(query, pins)
    for split in ("test", "validation"):
        if split in existing:
            return split
    if "train" not in existing:
        raise NoSuchRole(
            f"{label_of(dataset)} has no test split. Set dataset.eval_split to one of {', '.join(existing)}."
        )
    return "train" if sources.locate(query, pins).shared else "validation"


def _train_split(dataset: Dataset, pins: Pins) -> str:
    """If evaluation takes rows out of the train split, training gets the rest."""
    if dataset.split != "train" or dataset.eval_split not in ("eval", "validation"):
        return str(dataset.split)
    existing = sources.splits(_query(dataset, "train"), pins)
    if "train" not in existing:
        raise NoSuchRole(f"{label_of(dataset)} has no train split. Set dataset.split to one of {', '.join(existing)}.")
    holds_rows_out = _eval_split(dataset, pins) == "validation" and "validation" not in existing
    return "train-rest" if holds_rows_out else "train"


def _query(dataset: Dataset, split: str) -> sources.SplitQuery:
    values = {
        field.name: getattr(dataset, field.name) for field in fields(sources.SplitQuery) if field.name != "rows_are"
    }
    return replace(sources.SplitQuery(**values), split=split)


def source_overrides(config: Config, overrides: Overrides, seqlen: int) -> tuple[list[Overrides], list[str]]:
    """The overrides of each source that has a share of the samples, and a warning for each that has none."""
    sources, warnings = [], []
    for entry, _, count in _weighted(config):
        if count:
            sources.append(_for_training(overrides, entry, count, seqlen))
        else:
            warnings.append(f"With nsamples={config.nsamples}, the weight of {entry['name']} gives it no sample.")
    return sources, warnings


def trained_sources(config: Config, overrides: Overrides, seqlen: int) -> list[tuple[Overrides, float]]:
    """The overrides and the weight of each source that has a weight. Its chunks are those that it is sampled from."""
    weighted = _weighted(config)
    return [
        (_for_training(overrides, entry, count or 1, seqlen), weight) for entry, weight, count in weighted if weight
    ]


def _weighted(config: Config) -> list[tuple[dict[str, Any], float, int]]:
    """Each source's entry, its weight, and its share of the samples."""
    entries = _entries(config.dataset.sources)
    try:
        weights = [float(entry.get("weight", 1)) for entry in entries]
    except (TypeError, ValueError):
        raise UserError(f"Each weight in dataset.sources must be a number: {FORMS}.") from None
    return list(zip(entries, weights, shares(weights, config.nsamples), strict=True))


def _for_training(overrides: Overrides, entry: dict[str, Any], nsamples: int, seqlen: int) -> Overrides:
    return _without_datasets(overrides) | _of_source(entry) | {"nsamples": nsamples, "seqlen": seqlen}


def source_names(datasets: list[Dataset]) -> list[str]:
    """Each source's label, with its number where two share one."""
    labels = list(map(label_of, datasets))
    return [label if labels.count(label) == 1 else f"{label}-{index + 1}" for index, label in enumerate(labels)]


def evaluated_sources(config: Config, overrides: Overrides, seqlen: int) -> list[Overrides]:
    """The overrides of each source's own evaluation, under the mixture's protocol. All of its text is tokenized."""
    usual = "chat" if samples_any_replies(config, "eval") else config.eval_dataset.protocol
    common = _without_datasets(overrides) | {"seqlen": seqlen, "protocol": overrides.get("protocol") or usual}
    if config.protocol.windows == "choices":
        raise UserError("A mixture cannot hold questions. List the tasks, as in dataset=piqa,arc_easy, for their mean.")
    return [common | _of_source(entry | {"defer": False}) for entry in _entries(config.eval_dataset.sources)]


def _of_source(entry: dict[str, Any]) -> Overrides:
    """An entry holds the keys of a dataset, its weight, and perhaps its own `replies`."""
    dataset = {key: value for key, value in entry.items() if key not in ("weight", "replies")}
    return from_python({"dataset": dataset} | ({"replies": entry["replies"]} if "replies" in entry else {}))


def domain_names(datasets: list[Dataset]) -> list[str]:
    """Each source's label or, where two share one, its path and split."""
    labels = [label_of(dataset) for dataset in datasets]
    names = [
        label if labels.count(label) == 1 else f"{dataset.path or label} ({dataset.eval_split})".removesuffix(" (eval)")
        for label, dataset in zip(labels, datasets, strict=True)
    ]
    if len(set(names)) < len(names):
        raise UserError("Two of the mixture's sources have the same name, path and split. Leave one out.")
    return names


def _without_datasets(overrides: Overrides) -> Overrides:
    return {key: value for key, value in overrides.items() if not key.startswith(("dataset", "eval_dataset"))}


def _entries(given: Any) -> list[dict[str, Any]]:
    if isinstance(given, Mapping):
        given = [{"name": name, "weight": weight} for name, weight in given.items()]
    if not isinstance(given, list) or not given or not all(isinstance(entry, Mapping) for entry in given):
        raise UserError(f"A mixture needs named datasets and their weights: {FORMS}.")
    entries = [{"name": "files", **entry} if "path" in entry else dict(entry) for entry in given]
    if any(entry.get("name") in (None, "mixture") for entry in entries):
        raise UserError(f"Each source of a mixture needs a name, and cannot be a mixture itself: {FORMS}.")
    return entries
