"""A mixture's sources, each as the overrides of a request of its own, so that each one's sample is cached alone."""

from collections.abc import Mapping
from typing import Any

from stages.config.overrides import Overrides, from_python
from stages.config.schema import Config, Dataset
from stages.config.splits import label_of
from stages.messages import UserError
from stages.windows.mixture import shares

FORMS = (
    "'dataset.sources={wikitext2:1,c4:3}' or 'dataset.sources=[{name:files,path:a.txt,weight:1},{name:c4,weight:3}]'"
)


def source_overrides(config: Config, overrides: Overrides, seqlen: int) -> tuple[list[Overrides], list[str]]:
    """The overrides of each source that has a share of the samples, and a warning for each that has none."""
    entries = _entries(config.dataset.sources)
    try:
        weights = [float(entry.get("weight", 1)) for entry in entries]
    except (TypeError, ValueError):
        raise UserError(f"Each weight in dataset.sources must be a number: {FORMS}.") from None

    common = _without_datasets(overrides)
    sources, warnings = [], []
    for entry, count in zip(entries, shares(weights, config.nsamples), strict=True):
        dataset = {key: value for key, value in entry.items() if key != "weight"}
        if count:
            sources.append(common | from_python({"dataset": dataset, "nsamples": count, "seqlen": seqlen}))
        else:
            warnings.append(f"With nsamples={config.nsamples}, the weight of {entry['name']} gives it no sample.")
    return sources, warnings


def evaluated_sources(config: Config, overrides: Overrides, seqlen: int) -> list[Overrides]:
    """The overrides of each source's own evaluation, under the mixture's protocol. All of its text is tokenized."""
    common = _without_datasets(overrides) | {
        "seqlen": seqlen,
        "protocol": overrides.get("protocol") or config.eval_dataset.protocol,
    }
    entries = _entries(config.eval_dataset.sources)
    datasets = [{key: value for key, value in entry.items() if key != "weight"} for entry in entries]
    return [common | from_python({"dataset": dataset | {"defer": False}}) for dataset in datasets]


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
