"""Calibration samples in the forms that quantizers take."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from stages.export.manifests import manifest_of
from stages.files import atomic_file
from stages.messages import UserError


def to_dataset(samples: Any) -> Any:
    """A `datasets.Dataset` of `input_ids` and `attention_mask`, from a sample folder or `[nsamples, seqlen]` ids."""
    from datasets import Dataset

    from stages.export.arrow import lists

    ids = _load(samples) if isinstance(samples, str | os.PathLike) else np.asarray(samples)
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise UserError(f"Samples are integer ids shaped [nsamples, seqlen], not {ids.dtype} shaped {list(ids.shape)}.")
    ids = ids.astype(np.int64)
    return Dataset.from_dict({"input_ids": lists(ids), "attention_mask": lists(np.ones_like(ids))})


def write_text(folder: Path | str, destination: Path | str) -> None:
    """A sample folder as UTF-8 text for `llama-imatrix -f`, with a blank line between samples.

    Special tokens are kept as their text, except a leading BOS: llama.cpp puts its own at the head of every chunk.
    """
    from tokenizers import Tokenizer

    samples = _load(folder).tolist()
    if '"model":' not in (Path(folder) / "backend.json").read_text("utf-8"):
        raise UserError("Only samples of a tokenizer with a `tokenizers` backend can be exported as text.")
    tokenizer = Tokenizer.from_file(os.fspath(Path(folder) / "backend.json"))
    added = tokenizer.encode("").ids[:1]
    texts = [tokenizer.decode(ids[1:] if ids[:1] == added else ids, skip_special_tokens=False) for ids in samples]
    with atomic_file(destination) as file:
        # A window may begin or end inside a character, whose bytes decode to U+FFFD.
        file.write(("\n\n".join(text.strip("\ufffd") for text in texts) + "\n").encode())


def _load(folder: Any) -> np.ndarray:
    manifest_of(folder, "sample")
    return np.load(Path(folder) / "input_ids.npy")
