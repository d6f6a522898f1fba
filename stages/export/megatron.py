"""Tokens as Megatron's indexed dataset: the ids back to back in a `.bin`, and where each document lies in an `.idx`."""

import struct
from pathlib import Path

import numpy as np

from stages.export.manifests import DEFERRED, manifest_of
from stages.messages import UserError
from stages.util.files import atomic_file
from stages.util.ragged import Ragged
from stages.util.segments import open_documents
from stages.windows.chunkers import separated
from stages.windows.specials import lacks_eos

DTYPE_CODES = {"<u2": 8, "<i4": 4, "<i8": 5}
LONGEST = 2**31 - 1  # the index holds lengths as int32


def write_megatron(folder: Path | str, prefix: Path | str, eod: int | None = None) -> None:
    """Write a tokenize folder as `PREFIX.bin` and `PREFIX.idx`, with `eod` after each document that lacks it."""
    counts = manifest_of(folder, "tokenize")["counts"]
    if counts.get("deferred"):
        raise UserError(DEFERRED)
    write_indexed(open_documents(Path(folder) / "data"), counts["vocab_size"], prefix, eod)


def write_indexed(tokens: Ragged, vocab_size: int, prefix: Path | str, eod: int | None = None) -> None:
    """Write `PREFIX.bin` and `PREFIX.idx` for any documents whose ids are below `vocab_size`."""
    if eod is not None:
        vocab_size = max(vocab_size, eod + 1)
    if vocab_size < 65_500:  # Megatron's own threshold
        dtype = "<u2"
    elif vocab_size <= 2**31:
        dtype = "<i4"
    else:
        dtype = "<i8"
    filled = tokens.lengths > 0
    gets_eod = filled & (eod is not None and lacks_eos(tokens, eod))
    lengths = (tokens.lengths + gets_eod)[filled]
    if not len(lengths):
        raise UserError("The dataset has no tokens to export. Check its path and text field.")
    if lengths.max() > LONGEST:
        raise UserError(f"Megatron's documents hold at most {LONGEST} tokens. Split this text: dataset.documents=rows.")

    with atomic_file(f"{prefix}.idx") as index, atomic_file(f"{prefix}.bin") as data:
        for block, _ in separated(tokens, tokens.offsets[1:][gets_eod], eod or 0, dtype):
            data.write(block.data)
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, DTYPE_CODES[dtype], len(lengths), len(tokens) + 1))
        index.write(lengths.astype("<i4").data)
        index.write(((np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize).astype("<i8").data)
        index.write(np.append(0, np.cumsum(filled)).astype("<i8").data)
