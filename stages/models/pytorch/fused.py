"""Fused versions of two layers, which give the layers' own results."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.models.pytorch.plain import package_of

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
NORM_DEVICES = ("cuda",)  # on a CPU, torch's norm is the same operations as transformers'


@contextmanager
def fused_layers(model: nn.Module) -> Iterator[None]:
    """Replace some layers' `forward` with fused versions for the length of the block.

    The model must have run before, since some quantizers wrap each layer's `forward` in the first pass.
    """
    changed = []
    try:
        for layer in model.modules():
            if "forward" not in vars(layer) and (route := _route(type(layer).forward)):
                changed.append(layer)
                layer.forward = partial(route, layer)  # type: ignore[method-assign]
        yield
    finally:
        for layer in changed:
            vars(layer).pop("forward", None)


@cache
def _route(forward: Any) -> Callable[[nn.Module, Tensor], Tensor] | None:
    """The fused replacement for a layer's `forward`, if any. A copy of Llama's norm is recognized by its bytecode."""
    if not package_of(forward).startswith("transformers."):
        return None
    if forward.__qualname__ == "NewGELUActivation.forward":
        return _gelu
    if not forward.__qualname__.endswith("RMSNorm.forward"):
        return None
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    ours, llama = forward.__code__, LlamaRMSNorm.forward.__code__
    is_same = all(getattr(ours, part) == getattr(llama, part) for part in ("co_code", "co_consts", "co_names"))
    return _rms_norm if is_same and package_of(LlamaRMSNorm.forward) == LlamaRMSNorm.__module__ else None


def _rms_norm(layer: Any, hidden_states: Tensor) -> Tensor:
    """RMS norm in torch's fused kernel. The weight is applied afterwards, so that rounding matches the layer's own."""
    x, width = hidden_states, hidden_states.shape[-1]
    if x.device.type not in NORM_DEVICES or torch.is_autocast_enabled():
        return type(layer).forward(layer, x)
    if not _norm_agrees(x.device, x.dtype, width, layer.variance_epsilon):
        return type(layer).forward(layer, x)
    return layer.weight * functional.rms_norm(x, (width,), None, layer.variance_epsilon)


@cache
def _norm_agrees(device: torch.device, dtype: torch.dtype, width: int, epsilon: float) -> bool:
    """Whether torch's norm gives the layer's values, but for the order of a sum. Older versions round more often."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    if not hasattr(functional, "rms_norm"):
        return False
    scales = torch.logspace(-3, 3, 64, device="cpu")[:, None]
    x = (torch.randn(64, width, generator=torch.Generator().manual_seed(0), device="cpu") * scales).to(device, dtype)
    expected, found = LlamaRMSNorm(width, epsilon).to(device, dtype)(x), functional.rms_norm(x, (width,), None, epsilon)
    if found.dtype != expected.dtype or not torch.allclose(found, expected, max(1e-5, 2 * torch.finfo(dtype).eps)):
        return False
    return dtype.itemsize > 2 or bool((found != expected).float().mean() < 0.01)


def _gelu(layer: nn.Module, x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return type(layer).forward(layer, x)  # in half precision each step's rounding is part of the model's result
    if not x.is_cpu:
        return functional.gelu(x, approximate="tanh")
    # (1 + tanh(z)) / 2 is sigmoid(2z), which a CPU computes faster than torch's own fused kernel does its tanh.
    return torch.addcmul(x.new_tensor(_LINEAR), x, x, value=_CUBIC).mul_(x).sigmoid_().mul_(x)
