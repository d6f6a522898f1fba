"""mamba-jax's `dataset.py`: each document cut into padded chunks of `args.sequence_length`."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from stages.compat import hub_ids, loader_data
from stages.export.arrow import windows_dataset
from stages.tokens import text8
from stages.tokens.loading import load_tokenizer
from stages.tokens.tokenizer import as_tokenizer
from stages.util.ragged import Ragged
from stages.windows.chunkers import chunk

TOKENIZER = "EleutherAI/gpt-neox-20b"


def chunk_dataset(dataset: Any, args: Any, target_field: str | None = None, *, pad_id: int = 0) -> Any:
    """Cut each row of ids into chunks padded with `pad_id`. A row of text gives unpadded `[piece]` rows."""
    field, seqlen = _field(args, target_field), args.sequence_length

    def cut(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        rows = batch[field]
        offsets = np.cumsum([0, *map(len, rows)])
        plan, _ = chunk(offsets, "documents", seqlen)
        starts = plan.start - offsets[plan.group]
        pieces = [rows[row][start : start + seqlen] for row, start in zip(plan.group, starts, strict=True)]
        return {field: [[p] if isinstance(p, str) else [*p, *[pad_id] * (seqlen - len(p))] for p in pieces]}

    return dataset.map(cut, batched=True)


def pretokenize_dataset(dataset: Any, tokenizer: Any, args: Any, target_field: str | None = None) -> Any:
    field, encoder = _field(args, target_field), as_tokenizer(tokenizer).encoder()

    def encode(batch: dict[str, list[str]]) -> dict[str, list[np.ndarray]]:
        tokens = encoder.encode_all(batch[field])
        return {"input_ids": [tokens[row].astype(np.int32) for row in range(len(tokens))]}

    return dataset.map(encode, batched=True, remove_columns=dataset["train"].column_names)


def setup_text8_dataset(args: Any, dataset_text_field: str | None = None) -> tuple[Any, Any]:
    """Train and validation rows of `sequence_length` symbols, padded with spaces to one more, as torch tensors."""
    dataset = hub_ids.dataset_of(args.dataset, None, _field(args, dataset_text_field)) | {"encoding": "text8"}
    seqlen = args.sequence_length
    train, validation = (
        _chunks(
            loader_data.tokens(dataset | {"split": split}, None), seqlen, seqlen + 1, "int8", text8.PAD
        ).with_format("torch")
        for split in ("train", "validation")
    )
    return train, validation


def setup_hf_dataset(args: Any, dataset_text_field: str | None = None) -> tuple[Any, Any]:
    """Train and validation chunks, padded with 0, as NumPy arrays."""
    dataset = hub_ids.dataset_of(args.dataset, args.dataset_subset, _field(args, dataset_text_field))
    splits = hub_ids.with_validation(dataset, getattr(args, "validation_split_size", None) or 0.25)
    tokenizer, seqlen = get_tokenizer(args), args.sequence_length
    train, validation = (
        _chunks(loader_data.tokens(splits[split], tokenizer), seqlen, seqlen, "int32", 0).with_format("np")
        for split in ("train", "validation")
    )
    return train, validation


def get_tokenizer(args: Any) -> Any:
    tokenizer = load_tokenizer(TOKENIZER)
    tokenizer.pad_token_id = tokenizer.eos_token_id
    return tokenizer


def setup_dataloaders(args: Any, train_dataset: Any, validation_dataset: Any) -> tuple[DataLoader, DataLoader]:
    options = {"batch_size": args.micro_batch_size, "drop_last": True, "num_workers": args.num_workers}
    return DataLoader(train_dataset, shuffle=True, **options), DataLoader(validation_dataset, **options)


def torch_to_np_batch(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: column.numpy() if torch.is_tensor(column) else column for name, column in batch.items()}


def setup_dataset(args: Any, dataset_text_field: str | None = None) -> tuple[Any, Any]:
    setup = setup_text8_dataset if "text8" in args.dataset else setup_hf_dataset
    return setup(args, dataset_text_field)


def _field(args: Any, given: str | None) -> str:
    return getattr(args, "dataset_text_field", "text") if given is None else given


def _chunks(tokens: Ragged, seqlen: int, width: int, dtype: str, pad_id: int) -> Any:
    plan, _ = chunk(tokens.offsets, "documents", seqlen)
    return windows_dataset(tokens, plan, width, {"input_ids": dtype}, pad_id)
