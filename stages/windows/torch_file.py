"""Writes samples as a file for `torch.load`. Importing torch to do so would take longer than drawing them.

Such a file is a zip archive. It holds each tensor's bytes, and a pickle that names the function which rebuilds them.
"""

import pickle
import zipfile
from collections import OrderedDict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

_PROTOCOL = 2  # the one that `torch.load` takes with `weights_only=True`


def write_torch_file(path: Path, rows: list[np.ndarray]) -> None:
    """A list of int64 tensors, each of the shape [1, its row's length]."""
    tensors = b"".join(_tensor(str(index), len(row)) for index, row in enumerate(rows))
    listed = pickle.EMPTY_LIST + pickle.MARK + tensors + pickle.APPENDS
    files = {"data.pkl": pickle.PROTO + bytes([_PROTOCOL]) + listed + pickle.STOP}
    data = ((f"data/{index}", row.astype("<i8").tobytes()) for index, row in enumerate(rows))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in chain(files.items(), data, [("byteorder", b"little"), ("version", b"3\n")]):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)  # with a fixed date


def _tensor(file_name: str, length: int) -> bytes:
    kind = _name("torch", "LongStorage")
    storage = _tuple(_value("storage"), kind, _value(file_name), _value("cpu"), _value(length)) + pickle.BINPERSID
    offset, shape, strides, requires_grad, hooks = map(_value, (0, (1, length), (length, 1), False, OrderedDict()))
    arguments = _tuple(storage, offset, shape, strides, requires_grad, hooks)
    return _name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _value(value: Any) -> bytes:
    """A value's pickle, without the two opening bytes and the closing byte."""
    return pickle.dumps(value, _PROTOCOL)[2:-1]


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
