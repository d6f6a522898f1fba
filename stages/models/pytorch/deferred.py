"""A tensor that stays in a checkpoint's file until its values are needed.

transformers renames, fuses, casts and ties a checkpoint's tensors as it loads them. Given deferred tensors, it does all
of that without reading one, since an operation on deferred tensors alone only records itself. An operation that also
takes an ordinary tensor reads the values, so a model with deferred weights always gives its own results.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from stages.messages import UserError
from stages.models.folder import StoredTensor
from stages.scoring.cpu_products import linear

Rows = slice | Tensor  # of a tensor's first dimension
ALL = slice(None)
BLOCK = 1 << 23  # values of a large matrix, such as the head, that are read at once

_aten = torch.ops.aten
_ELEMENTWISE = (_aten.detach.default, _aten.alias.default, _aten.clone.default, _aten._to_copy.default)
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool", "U8": "uint8"}
_DTYPES |= {"I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64", "F8_E4M3": "float8_e4m3fn"}


class Deferred(Tensor):
    _read_rows: Callable[[Rows], Tensor]
    sources: list[str]  # the names of the file's tensors that it is made of, in order

    @staticmethod
    def __new__(cls, like: Tensor, device: Any, read_rows: Callable[[Rows], Tensor], sources: list[str]) -> "Deferred":
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)  # type: ignore[attr-defined]
        self._read_rows, self.sources = read_rows, sources
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def read(self, rows: Rows = ALL) -> Tensor:
        return self._read_rows(rows)

    def blocks(self) -> list[slice]:
        step = max(1, BLOCK * len(self) // self.numel())
        return [slice(first, first + step) for first in range(0, len(self), step)]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        """The embeddings and the head may be larger than any layer, so only some of their rows are read at a time."""
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.embedding and not isinstance(args[0], cls):
                return args[1].read(args[0].cpu())
            if func is functional.linear and isinstance(args[1], cls) and not kwargs:
                return _linear_by_blocks(*args)
            if func is torch.equal and all(isinstance(one, cls) and one.shape == args[0].shape for one in args):
                return all(func(args[0].read(rows), args[1].read(rows)) for rows in args[0].blocks())
            if func is Tensor.numpy:
                return args[0].read().numpy()
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func._schema.is_mutable and (isinstance(args[0], cls) or func is _aten.copy_.default):
            raise UserError(
                "The model changes its weights in place, so it cannot run layer by layer. Raise max_memory, or set "
                "device=auto."
            )

        def compute() -> Any:
            return func(*tree_map(read, args), **tree_map(read, kwargs))

        tensors = [one for one in tree_flatten((args, kwargs))[0] if isinstance(one, Tensor)]
        if not all(isinstance(one, cls) for one in tensors):
            return compute()
        try:
            on_meta = kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {})
            outputs, structure = tree_flatten(func(*tree_map(_shape_only, args), **tree_map(_shape_only, on_meta)))
        except (RuntimeError, NotImplementedError):  # the result depends on the values
            return compute()

        def read_rows(index: int, rows: Rows) -> Tensor:
            if func in _ELEMENTWISE:
                return func(args[0].read(rows), **kwargs)
            if func is _aten.slice.Tensor and len(args) == 4 and args[1] == 0:
                return _some(args[0].read(slice(*args[2:])), rows)
            return _some(tree_flatten(compute())[0][index], rows)

        device = kwargs.get("device") or tensors[0].device
        sources = list(dict.fromkeys(name for one in tensors for name in one.sources))  # type: ignore[attr-defined]
        deferred = [cls(like, device, partial(read_rows, index), sources) for index, like in enumerate(outputs)]
        return tree_unflatten(deferred, structure)


def read(value: Any) -> Any:
    return value.read() if isinstance(value, Deferred) else value


def is_ordinary(weight: Any) -> bool:
    """Whether the tensor is a plain weight, and not of a quantizer's own class."""
    return type(weight) in (nn.Parameter, Deferred)


def from_file(name: str, stored: StoredTensor) -> Tensor:
    """A tensor of a safetensors file. Vectors are small, so they are read at once."""
    if stored.dtype not in _DTYPES:
        raise UserError(f"{stored.path} holds a tensor of the type {stored.dtype}, which cannot be read by layer.")
    like = torch.empty(stored.shape, dtype=getattr(torch, _DTYPES[stored.dtype]), device="meta")
    if not stored.bytes:
        return torch.empty_like(like, device="cpu")
    count = len(like) if like.ndim else 1
    width = stored.bytes // count

    def read_rows(rows: Rows) -> Tensor:
        if isinstance(rows, slice):
            first, stop, _ = rows.indices(count)
            content = np.fromfile(stored.path, np.uint8, (stop - first) * width, offset=stored.offset + first * width)
            shape: tuple[int, ...] = (stop - first,)
        else:
            content = np.memmap(stored.path, np.uint8, "r", stored.offset, (count, width))[rows.numpy()]
            shape = tuple(rows.shape)
        return torch.from_numpy(content).view(like.dtype).view(*shape, *like.shape[1:])

    return Deferred(like, "cpu", read_rows, [name]) if like.ndim > 1 else read_rows(ALL).view(like.shape)


def _linear_by_blocks(inputs: Tensor, weight: Deferred, bias: Tensor | None = None) -> Tensor:
    outputs = [linear(inputs, weight.read(rows), bias if bias is None else bias[rows]) for rows in weight.blocks()]
    return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


def _some(tensor: Tensor, rows: Rows) -> Tensor:
    return tensor if rows is ALL else tensor[rows]


def _shape_only(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
