"""Watches the products with a model's matrices as torch runs them, and hands each over with its gradient."""

import math
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stages.util.libraries import without_autocast

# The plan's windows that are the rows of the running batch. Each greenlet has its own value.
WINDOWS = ContextVar("windows", default=np.empty(0, np.int64))  # noqa: B039 (it is never written to)
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, torch.bmm, Tensor.mm, Tensor.bmm)


def is_matrix(path: str, weight: Tensor) -> bool:
    """Whether the parameter is a matrix or a stack of experts' matrices. A stack of biases has two dimensions too."""
    return weight.ndim in (2, 3) and not re.search(r"conv|(bias|A_log)[^.]*$", path)


def expert_in(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"\bexperts\.(\d+)\.", name)) else None


class Parameters:
    """Finds the name of a model's parameter, also while its layers are read and dropped."""

    def __init__(self, model: nn.Module) -> None:
        modules = model.named_modules(remove_duplicate=False)
        self._slots = [(f"{name}.{key}".lstrip("."), one, key) for name, one in modules for key in one._parameters]
        self._by_identity: dict[int, list[tuple[str, nn.Module, str]]] = {}

    def path_of(self, value: Any, is_lookup: bool = False) -> str | None:
        """A tied weight has two names: the first as the embeddings, and the last as the head."""
        if not isinstance(value, nn.Parameter):
            return None
        slots = self._by_identity.get(id(value))
        if not slots or slots[0][1]._parameters[slots[0][2]] is not value:
            self._by_identity = {}
            for slot in self._slots:
                self._by_identity.setdefault(id(slot[1]._parameters[slot[2]]), []).append(slot)
            slots = self._by_identity.get(id(value))
        return slots[0 if is_lookup else -1][0] if slots else None


@dataclass(frozen=True)
class Product:
    """One use of a matrix, or of one expert's."""

    path: str
    parameter: Tensor
    weight: Tensor  # the view of the parameter that is used, as [outputs, inputs]; for a lookup, the table
    inputs: Tensor  # [tokens, inputs]; for a lookup, the ids
    windows: np.ndarray  # that the tokens come from

    @property
    def is_lookup(self) -> bool:
        return self.inputs.ndim == 1

    @property
    def expert(self) -> int | None:
        """The place of the weight in a stack of experts."""
        if self.parameter.ndim == 2:
            return None
        return int(self.weight.storage_offset() - self.parameter.storage_offset()) // self.parameter.stride(0)

    @property
    def is_whole(self) -> bool:
        return self.weight.numel() == math.prod(self.parameter.shape[-2:])

    @property
    def is_transposed(self) -> bool:
        return (self.weight.shape, self.weight.stride()) != (self.parameter.shape[-2:], self.parameter.stride()[-2:])

    def count_tokens(self) -> Tensor:
        """Llama 4 gives each expert every token, with zeros for those that went to another."""
        is_routed = self.expert is not None
        return self.inputs.any(1).sum() if is_routed else self.inputs.new_full((), len(self.inputs), dtype=torch.int64)

    def same_view(self, values: Tensor) -> Tensor:
        """The view of `values` that the weight is of the parameter."""
        if self.weight is self.parameter:
            return values
        base, values = (one if self.expert is None else one[self.expert] for one in (self.parameter, values))
        values = values if values.stride() == base.stride() else torch.empty_like(base).copy_(values)
        offset = values.storage_offset() + self.weight.storage_offset() - base.storage_offset()
        return values.as_strided(self.weight.shape, self.weight.stride(), offset)


class Stacks:
    """A model's stacks of experts. Experts with parameters of their own are one stack, with * for their number."""

    def __init__(self, model: nn.Module) -> None:
        self.sizes: dict[str, int] = {}
        for path, weight in ((path, one) for path, one in model.named_parameters() if is_matrix(path, one)):
            if (expert := expert_in(path)) is not None:
                self.sizes[_of_every_expert(path)] = expert + 1
            elif weight.ndim == 3 and len(weight) > 1:
                self.sizes[path] = len(weight)

    @staticmethod
    def place_of(product: Product) -> tuple[str, int]:
        """The path of the product's stack and its place there. Any other matrix has its own path, and the place 0."""
        return _of_every_expert(product.path), product.expert or expert_in(product.path) or 0


def _of_every_expert(path: str) -> str:
    return re.sub(r"\bexperts\.\d+\.", "experts.*.", path)


# Takes a product and the gradient at its output, as [tokens, outputs].
Watcher = Callable[[Product, Tensor], None]


class WatchedProducts(TorchFunctionMode):
    """Calls the watcher when the backward pass reaches a product. That pass ends at the embeddings."""

    def __init__(self, parameters: Parameters, watcher: Watcher) -> None:
        super().__init__()
        self._parameters, self._watcher = parameters, watcher
        self._start = torch.zeros((), requires_grad=True)

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        windows = WINDOWS.get()
        if func is functional.embedding and args[0].shape[:-1] == (1,):  # positions, which all windows share
            args = (args[0].expand(max(1, len(windows)), -1), *args[1:])
        output = call_with_float32_attention(func, args, kwargs or {})
        for inputs, weight, is_on_the_left in _operands(func, args) if torch.is_grad_enabled() else ():
            parameter = weight if weight._base is None else weight._base
            path = self._parameters.path_of(parameter, func is functional.embedding)
            if path and is_matrix(path, parameter) and output.numel():
                # A hook on a view would be lost if the model changed that view in place.
                if not output.requires_grad or output._is_view():
                    output = output + self._start.to(output)
                inputs = inputs.detach().mT if is_on_the_left else inputs.detach()
                output.register_hook(partial(self._report, path, parameter, weight, inputs, is_on_the_left, windows))
        return output

    def _report(
        self,
        path: str,
        parameter: Tensor,
        weight: Tensor,
        inputs: Tensor,
        is_on_the_left: bool,
        windows: np.ndarray,
        gradient: Tensor,
    ) -> None:
        gradient = gradient.mT if is_on_the_left else gradient
        uses = zip(weight, inputs, gradient, strict=True) if weight.ndim == 3 else [(weight, inputs, gradient)]
        for matrix, rows, its_gradient in uses:
            rows = rows.reshape(-1, rows.shape[-1]) if rows.is_floating_point() else rows.flatten()
            self._watcher(Product(path, parameter, matrix, rows, windows), its_gradient.reshape(len(rows), -1))


def _operands(func: Callable, args: Sequence) -> list[tuple[Tensor, Tensor, bool]]:
    """The ways to read a call as a product: its inputs, its weight as [outputs, inputs], and if that comes first."""
    if func in (functional.linear, functional.embedding) and len(args) > 1:
        return [(args[0], args[1], False)]
    if func is torch.addmm and len(args) == 3:
        return [(args[1], args[2].mT, False)]
    if func in _MATMULS and len(args) == 2 and all(one.ndim in (2, 3) for one in args):
        return [(args[0], args[1].mT, False), (args[1], args[0], True)]
    return []


def call_with_float32_attention(func: Callable, args: Sequence, kwargs: dict[str, Any]) -> Any:
    """Attention scores are kept in float32, since rounding them to half precision can swamp their gradient."""
    if func is functional.scaled_dot_product_attention:
        with torch.enable_grad():  # so that a layer which is run twice takes the same kernel both times
            return _in_float32(func, *args, **kwargs).to(args[0].dtype)
    if func in _MATMULS and [one.ndim for one in args] == [4, 4]:  # batch, head and a matrix
        left, right = args
        is_queries_by_keys = right.stride(-2) == 1
        return _in_float32(torch.matmul, left, right) if is_queries_by_keys else left.to(right.dtype) @ right
    return func(*args, **kwargs)


def _in_float32(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    with without_autocast(args[0].device.type):
        return function(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
