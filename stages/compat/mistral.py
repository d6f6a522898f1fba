"""Mistral's `corpora/auto.py`: rows concatenated a thousand at a time and cut into strided windows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict
from torch.utils.data import IterableDataset
from transformers import BatchEncoding
from typing_extensions import Self

from stages.compat import hub_ids, loader_data
from stages.corpus.detokenizers import DETOKENIZERS
from stages.export.arrow import lists, windows_dataset
from stages.messages import UserError
from stages.tokens.loading import load_tokenizer
from stages.tokens.passages import split_strict
from stages.tokens.tokenizer import as_tokenizer
from stages.util.ragged import Ragged
from stages.windows import chunkers
from stages.windows.chunkers import chunk
from stages.windows.plan import Plan

Paths = Mapping[str, Path] | None


@dataclass(frozen=True, eq=False, repr=False)
class IndexedDataset(IterableDataset[Any]):
    """Windows read from the token file as they are asked for. Every epoch has the same order."""

    tokens: Ragged
    plan: Plan
    constants: dict[str, int]  # the tokenizer's other outputs, each one value throughout
    labelled: bool
    shuffles: tuple[tuple[int, int], ...] = ()

    def seeded_shuffle(self, seed: int, buffer_size: int = 10000) -> Self:
        if buffer_size < 1:
            raise UserError(f"The shuffle buffer's size must be positive, not {buffer_size}. None turns it off.")
        return replace(self, shuffles=(*self.shuffles, (seed, buffer_size)))

    def __iter__(self) -> Iterator[Any]:
        order: Iterable[int] = range(len(self.plan))
        for seed, size in self.shuffles:
            order = chunkers.buffered(order, seed, size)
        for index in order:
            ids, overlap = self.plan.window(self.tokens.values, index).tolist(), self.plan.score_from[index]
            item = {"input_ids": ids} | {name: [value] * len(ids) for name, value in self.constants.items()}
            yield BatchEncoding(item | ({"labels": [-100] * overlap + ids[overlap:]} if self.labelled else {}))


def build_indexed_dataset(
    tokenizer: Any,
    paths: Paths,
    dataset_id: str,
    dataset_name: str | None,
    dataset_dir: str | None,
    seq_len: int,
    stride: int | None = None,
    preprocessing_num_proc: int = 64,
    ignore_train: bool = False,
    shuffle_seed: int = 42,
    train_shuffle_buffer_size: int | None = 10000,
) -> dict[str, IndexedDataset]:
    """An iterable of windows for each split: of the train and validation files in `dataset_dir`, or else of the id."""
    tokenizer = _loaded(tokenizer)
    if not stride:
        stride = seq_len
    dataset = hub_ids.dataset_of(dataset_id, dataset_name) if dataset_dir is None else hub_ids.files_of(dataset_dir)
    result = {}
    for split, settings in hub_ids.by_split(dataset | _detokenizing(dataset_id)).items():
        if (split == "train" and ignore_train) or (split == "test" and dataset_dir is not None):
            continue
        tokens = loader_data.tokens(settings, tokenizer)
        plan, _ = chunk(tokens.offsets, "mistral_indexed", seq_len, stride)
        result[split] = IndexedDataset(tokens, plan, _constants(tokenizer), labelled=stride != seq_len)
    if "train" in result and train_shuffle_buffer_size is not None:
        result["train"] = result["train"].seeded_shuffle(shuffle_seed, train_shuffle_buffer_size)
    return result


def get_auto_dataset(
    tokenizer: Any,
    paths: Paths,
    dataset_id: str = "wikitext",
    dataset_name: str | None = "wikitext-103-raw-v1",
    validation_ratio: float = 0.0005,
    seq_len: int = 1024,
    preprocessing_num_proc: int = 64,
    stride: int = -1,
    ignore_train: bool = False,
) -> Any:
    """A `DatasetDict` of full windows, whose labels are -100 where a window overlaps the one before.

    `preprocessing_num_proc` starts no process. It still says into how many shards the rows fall before they are
    grouped, because the original's windows depend on that.
    """
    tokenizer, stride = _loaded(tokenizer), seq_len if stride < 0 else stride
    dataset = hub_ids.dataset_of(dataset_id, dataset_name) | _detokenizing(dataset_id)
    columns = {"input_ids": "int32", **dict.fromkeys(_constants(tokenizer), "int8"), "labels": "int32"}
    shards = max(preprocessing_num_proc, 1) if preprocessing_num_proc else 1
    folder = paths.get("preprocessed") if paths else None
    result = DatasetDict()
    for split, settings in hub_ids.with_validation(dataset, validation_ratio).items():
        if split == "train" and ignore_train:
            continue
        tokens = loader_data.tokens(settings, tokenizer)
        plan, _ = chunk(tokens.offsets, "mistral_auto", seq_len, stride, shards=shards)
        result[split] = windows_dataset(tokens, plan, seq_len, columns, folder=folder)
    return result


def auto_detokenize(dataset_id: str, dataset: Any, preprocess_path: Path, preprocessing_num_proc: int = 4) -> Any:
    """`dataset` with each row's text detokenized, if the id is WikiText's."""
    if not _detokenizing(dataset_id):
        return dataset
    return dataset.map(lambda batch: {"text": list(map(DETOKENIZERS["wikitext"], batch["text"]))}, batched=True)


def get_lambada(
    tokenizer: Any,
    paths: Paths,
    dataset_id: str = "lambada",
    dataset_name: str | None = None,
    validation_ratio: float = 0.0005,
    seq_len: int = 1024,
    preprocessing_num_proc: int = 4,
    stride: int = -1,
    ignore_train: bool = False,
) -> Any:
    """A `DatasetDict` of every split but train: a passage a row, padded with EOS, with labels for its last word."""
    tokenizer = _loaded(tokenizer)
    dataset = hub_ids.dataset_of(dataset_id, dataset_name)
    splits = {split: settings for split, settings in hub_ids.by_split(dataset).items() if split != "train"}
    if not splits:  # a lone file is listed as train, whatever its name
        splits = {"test": dataset | {"split": "eval"}}
    return DatasetDict({split: _passages(loader_data.documents(splits[split]), tokenizer, seq_len) for split in splits})


ONLINE_EVAL_DATA_REGISTRY = {
    "wikitext": {"id": "wikitext", "name": "wikitext-103-raw-v1", "generator": get_auto_dataset},
    "lambada": {"id": "lambada", "name": None, "generator": get_lambada},
}


def _passages(texts: Ragged, tokenizer: Any, seq_len: int) -> Any:
    if tokenizer.eos_token_id is None:
        raise UserError("LAMBADA's passages are padded with EOS, and this tokenizer has none. Set its eos_token.")
    halves = (
        as_tokenizer(tokenizer)
        .encoder()
        .encode_all([half for row in range(len(texts)) for half in split_strict(texts.text(row))])
    )
    contexts, lengths = halves.lengths[::2], np.diff(halves.offsets[::2])
    if lengths.max(initial=0) > seq_len:
        raise UserError(f"The longest passage has {lengths.max()} tokens, more than seq_len={seq_len}. Raise seq_len.")
    place = np.arange(seq_len)
    real = place < lengths[:, None]
    ids = np.full(real.shape, tokenizer.eos_token_id, np.int32)
    ids[real] = halves.values
    labels = np.where(real & (place >= contexts[:, None]), ids, np.int64(-100))
    columns = {"input_ids": ids, "labels": labels, "attention_mask": real.astype(np.int8)}
    return Dataset.from_dict({name: lists(column) for name, column in columns.items()})


def _detokenizing(dataset_id: str) -> dict[str, str]:
    return {"detokenizer": "wikitext", "detokenize_by": "row"} if hub_ids.is_wikitext(dataset_id) else {}


def _constants(tokenizer: Any) -> dict[str, int]:
    outputs = {"token_type_ids": 0, "attention_mask": 1}
    return {name: value for name, value in outputs.items() if name in tokenizer.model_input_names}


def _loaded(tokenizer: Any) -> Any:
    return load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer
