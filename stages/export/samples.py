"""Calibration samples in the forms that quantizers take."""

import os
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stages.export.manifests import manifest_of
from stages.messages import UserError
from stages.tokens.decoder import backend_decoder
from stages.tokens.slow.encoder import MARK, rules_of
from stages.util.files import atomic_file
from stages.util.ragged import Ragged
from stages.windows.samplers import unpadded


def to_dataset(samples: Any) -> Any:
    """A `datasets.Dataset` of `input_ids` and `attention_mask`, from a sample folder or a row of ids for each sample.

    Samples of unequal length keep their lengths.
    """
    import pyarrow as pa
    from datasets import Dataset

    rows = _load(samples) if isinstance(samples, str | os.PathLike) else [np.asarray(row) for row in samples]
    for row in rows:
        if row.ndim != 1 or row.dtype.kind not in "iu":
            shape = [len(rows), *row.shape]
            raise UserError(f"Samples are integer ids shaped [nsamples, seqlen], not {row.dtype} shaped {shape}.")
    ids = Ragged.of(unpadded(rows))
    columns = {"input_ids": ids.values, "attention_mask": np.ones_like(ids.values)}
    return Dataset.from_dict({name: pa.ListArray.from_arrays(ids.offsets, values) for name, values in columns.items()})


def write_text(folder: Path | str, destination: Path | str) -> str:
    """A sample folder as UTF-8 text for `llama-imatrix -f`, with a blank line between samples.

    Special tokens are kept as their text, except a leading BOS: llama.cpp puts its own at the head of every chunk.
    Returns the command that reads the file.
    """
    samples = [row.tolist() for row in _load(folder)]
    added, decode, specials = _decoding((Path(folder) / "backend.json").read_text("utf-8"))
    texts = [decode(ids[1:] if ids[:1] == added else ids) for ids in samples]
    with atomic_file(destination) as file:
        # A window may begin or end inside a character, whose bytes decode to U+FFFD.
        file.write(("\n\n".join(text.strip("\ufffd") for text in texts) + "\n").encode())
    flags = [
        "-c",
        str(max(map(len, samples))),
        *["--parse-special"] * any(special in text for text in texts for special in specials),
    ]
    return shlex.join(["llama-imatrix", "-m", "MODEL.gguf", "-f", os.fspath(destination), "-o", "imatrix.gguf", *flags])


def _decoding(backend_json: str) -> tuple[list[int], Callable[[list[int]], str], list[str]]:
    """The id that the tokenizer puts first, if any, a function that decodes ids, and the text of the special tokens."""
    from tokenizers import Tokenizer

    if backend_json.startswith(MARK):
        rules = rules_of(backend_json)
        space = " " if rules.adds_space else ""

        def decode(ids: list[int]) -> str:
            return b"".join(map(rules.spell, ids)).decode(errors="replace").removeprefix(space)

        return rules.before, decode, [token["content"] for token in rules.added_tokens if token["special"]]
    if '"model":' not in backend_json:
        raise UserError("Only samples of a tokenizer with a `tokenizers` backend can be exported as text.")
    tokenizer = Tokenizer.from_str(backend_json)
    specials = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    added = tokenizer.encode("").ids[:1]
    if getattr(tokenizer.model, "byte_fallback", False):  # its decoder loses a whole run of bytes that is cut
        return added, backend_decoder(tokenizer.to_str()).with_special_tokens().decode, specials
    return added, partial(tokenizer.decode, skip_special_tokens=False), specials


def _load(folder: Any) -> list[np.ndarray]:
    manifest_of(folder, "sample")
    return unpadded(np.load(Path(folder) / "input_ids.npy"))
