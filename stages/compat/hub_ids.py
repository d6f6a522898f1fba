"""What the training loaders passed to `datasets.load_dataset`, as this package's datasets."""

import os
from typing import Any

from stages.compat import loader_data
from stages.corpus.catalog import HUB_NAMES
from stages.corpus.hub import full_id
from stages.messages import UserError

WIKITEXT = "Salesforce/wikitext"
WIKITEXT_DATASETS = {
    "wikitext-2-raw": "wikitext2",
    "wikitext-2": "wikitext2_tokens",
    "wikitext-103-raw": "wikitext103",
    "wikitext-103": "wikitext103_tokens",
}
ROWS = {"documents": "rows", "detokenizer": None, "eval_split": None}  # the adapters name each split themselves


def is_wikitext(dataset_id: str) -> bool:
    return dataset_id in ("wikitext", WIKITEXT)


def dataset_of(dataset_id: str, subset: str | None = None, text_field: str = "text") -> dict[str, Any]:
    """Settings under which each row is a document, unchanged. A known id gives its pinned files."""
    if os.path.isdir(dataset_id):
        return files_of(dataset_id, text_field)
    if corpus := HUB_NAMES.get((full_id(dataset_id), subset)):
        return {"name": WIKITEXT_DATASETS.get(corpus, corpus), **ROWS}
    if is_wikitext(dataset_id):
        subsets = ", ".join(name + "-v1" for name in WIKITEXT_DATASETS)
        raise UserError(f"{dataset_id} has no subset {subset!r}. Use one of {subsets}.")
    return {"name": "hub", "id": dataset_id, "subset": subset, "text_field": text_field, **ROWS}


def files_of(path: str, text_field: str = "text") -> dict[str, Any]:
    return {"name": "files", "path": os.fspath(path), "text_field": text_field, "lines": True, **ROWS}


def by_split(dataset: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Settings for each split that the dataset has."""
    return {split: dataset | {"split": split} for split in loader_data.splits(dataset)}


def with_validation(dataset: dict[str, Any], share: float) -> dict[str, dict[str, Any]]:
    """The dataset's splits. Without a validation split, a seeded `share` of train is held out as one."""
    splits = by_split(dataset)
    if "train" not in splits:
        raise UserError(f"The dataset has no train split, only {' and '.join(splits)}. Name a file with train in it.")
    if "validation" in splits:
        return splits
    if share >= 1:  # a number of rows, as in `train_test_split`; the share is rounded up, so aim half a row lower
        share = (share - 0.5) / len(loader_data.documents(splits["train"]))
    carved = dataset | {"validation_share": share, "split_by_content": False}
    return {"train": carved | {"split": "train-rest"}, "validation": carved | {"split": "validation"}}
