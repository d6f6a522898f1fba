"""The sizes of the tensors in a checkpoint's files, read from their headers."""

import json
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from stages.models.folder import weights_files

# Masks and tables that older versions saved, and that a model now computes.
NOT_A_WEIGHT = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|causal_mask|masked_bias|_extra_state|_float_tensor"
    r"|(attn|attention)\.bias)$"
)
_FLOAT_WIDTHS = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_MAX_HEADER = 10**8  # bytes, as the safetensors format allows


class StoredTensor(NamedTuple):
    bytes: int
    float_width: int | None  # the bytes of one value, if the values are floats of 16 bits or more


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The weights, by name. A file that cannot be read gives none, since loading is what reports it."""
    found: dict[str, StoredTensor] = {}
    for name in weights_files(folder):
        if name.endswith((".safetensors", ".bin")):
            with suppress(Exception):
                found |= _tensors_in(folder / name, (folder / name).stat().st_ctime_ns)
    return {name: tensor for name, tensor in found.items() if not NOT_A_WEIGHT.search(name)}


def float_width(tensors: dict[str, StoredTensor]) -> int | None:
    """The bytes of one value in the floating-point type that most of the weights have."""
    values: Counter[int] = Counter()
    for tensor in tensors.values():
        if tensor.float_width:
            values[tensor.float_width] += tensor.bytes // tensor.float_width
    return max(values, key=values.__getitem__, default=None)


@lru_cache(maxsize=1024)
def _tensors_in(path: Path, changed_at: int) -> dict[str, StoredTensor]:
    if path.suffix == ".bin":
        import torch

        return {
            name: StoredTensor(one.nbytes, one.itemsize if one.is_floating_point() and one.itemsize > 1 else None)
            for name, one in torch.load(path, map_location="meta", weights_only=True).items()
        }
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER)))
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(entry["data_offsets"][1] - entry["data_offsets"][0], _FLOAT_WIDTHS.get(entry["dtype"]))
        for name, entry in header.items()
    }
