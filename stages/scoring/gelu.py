"""GPT-2's activation in fewer passes: transformers spells it as eight operations, each with a new tensor."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.scoring.plain import package_of

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


@contextmanager
def fused_gelu(model: nn.Module) -> Iterator[None]:
    from transformers.activations import NewGELUActivation

    layers = [layer for layer in model.modules() if type(layer) is NewGELUActivation and "forward" not in vars(layer)]
    if package_of(NewGELUActivation.forward) != NewGELUActivation.__module__:  # someone has replaced it
        layers = []
    try:
        for layer in layers:
            layer.forward = partial(_gelu, layer)  # type: ignore[method-assign]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _gelu(layer: nn.Module, x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return type(layer).forward(layer, x)  # in half precision each step's rounding is part of the model's result
    if not x.is_cpu:
        return functional.gelu(x, approximate="tanh")
    # (1 + tanh(z)) / 2 is sigmoid(2z), which a CPU computes faster than torch's own fused kernel does its tanh.
    return torch.addcmul(x.new_tensor(_LINEAR), x, x, value=_CUBIC).mul_(x).sigmoid_().mul_(x)
