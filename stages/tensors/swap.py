"""Runs a reference with some of another model's weights in place of its own. No weight is changed."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stages.tensors.products import Parameters, call_with_float32_attention
from stages.tensors.weights import Weights


class Swap(TorchFunctionMode):
    """`names` are tensors of the model's file. None stands for all the weights, with the norms and biases."""

    def __init__(self, parameters: Parameters, weights: Weights, names: Collection[str] | None) -> None:
        super().__init__()
        self._parameters, self._vectors = parameters, weights.vectors if names is None else {}
        swapped = {one.name for matrix in weights.matrices for one in matrix.stored} if names is None else set(names)
        changed = (matrix for matrix in weights.matrices if matrix.is_changed)
        self._matrices = {matrix.path: matrix for matrix in changed if swapped.intersection(matrix.names(None))}
        # A layer's experts take turns with its two or three stacks of matrices.
        self._read = lru_cache(3)(lambda matrix: matrix.with_only(swapped))

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        args = [self.value_of(one, func is functional.embedding) for one in args]
        return call_with_float32_attention(func, args, {key: self.value_of(one) for key, one in (kwargs or {}).items()})

    def value_of(self, value: Any, is_lookup: bool = False) -> Any:
        """The model's values if this is a swapped parameter, and otherwise the argument itself."""
        path = self._parameters.path_of(value, is_lookup) or ""
        return self._read(self._matrices[path]) if path in self._matrices else self._vectors.get(path, value)
