"""Float32 matrix products on a CPU, through the faster of the two libraries that torch ships.

torch sends these products to its BLAS, which on x86 is MKL. On AMD's processors with AVX-512, oneDNN is twice as fast.
The two are timed once in a process. Weights are read where they are, so no second copy of them is made.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stages.util.libraries import is_cpu_autocast_enabled

MIN_GAIN = 1.25  # oneDNN must be so much faster, so that noise seldom changes the choice and with it the rounding
MIN_WORK = 2**22  # multiplications in a product; a smaller one takes less time than a call to oneDNN does
MIN_ATTENTION = 512  # tokens; torch's own attention is as fast on fewer
MAX_ATTENTION = 4096  # beyond this, blocks of ever new sizes leave gigabytes of the heap unused
ATTENTION_ROWS = 384  # queries at a time, counting every head that shares the keys
_FEW_ROWS = 16  # a product with fewer rows takes as long as with these, since it waits for the weights


def fast_products() -> AbstractContextManager[Any]:
    """Send this thread's large float32 products on the CPU to oneDNN, if that is the faster library here."""
    return _OneDnnMode() if onednn_is_faster() else nullcontext()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, through the faster library. Gradients reach the inputs through that library too."""
    if not _suits_onednn(inputs, weight, bias):
        return functional.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():
        return onednn_linear(inputs, weight, bias)
    product = _LinearWithGradient.apply(inputs, weight)
    return product if bias is None else product + bias


@cache
def onednn_is_faster() -> bool:
    """Whether oneDNN gives torch's own product, and clearly sooner. Some builds lack it, or let it round coarsely."""
    generator = torch.Generator().manual_seed(0)
    inputs, weight = torch.rand(2, 768, 768, generator=generator, dtype=torch.float32, device="cpu") - 0.5
    seconds: dict[Callable[..., Tensor], list[float]] = {functional.linear: [], onednn_linear: []}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            if not torch.allclose(onednn_linear(inputs, weight), functional.linear(inputs, weight), atol=1e-4):
                return False
        except (AttributeError, RuntimeError):
            return False
        for product in [*seconds] * 4:
            start = time.perf_counter()
            product(inputs, weight)
            seconds[product].append(time.perf_counter() - start)
    return min(seconds[functional.linear]) > MIN_GAIN * min(seconds[onednn_linear])


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def _are_plain_float32(*tensors: Any) -> bool:
    """Whether torch would multiply these in float32 on the CPU, with no quantizer's class or autocast in between."""
    for one in tensors:
        if type(one) not in (Tensor, nn.Parameter) or one.dtype != torch.float32:
            return False
        if not one.is_cpu or one.layout != torch.strided or not one.numel():
            return False
    return bool(torch.backends.mkldnn.enabled) and not is_cpu_autocast_enabled()


def _suits_onednn(inputs: Any, weight: Any, bias: Any) -> bool:
    if not _are_plain_float32(inputs, weight) or weight.ndim != 2 or inputs.shape[-1:] != weight.shape[1:]:
        return False
    if max(inputs.numel(), _FEW_ROWS * weight.shape[1]) * len(weight) < MIN_WORK or inputs.ndim < 2:
        return False
    if bias is not None and not (_are_plain_float32(bias) and bias.shape == weight.shape[:1] and bias.is_contiguous()):
        return False
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()  # oneDNN is far slower on other strides
    return is_dense and not (weight.requires_grad and torch.is_grad_enabled()) and onednn_is_faster()


class _LinearWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return onednn_linear(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return linear(gradient, context.saved_tensors[0].T), None


# Each function below takes the arguments of the torch function that it stands in for. It returns None for a call that
# it leaves to torch.


def _linear(inputs: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return linear(inputs, weight, bias)


def _addmm(bias: Any, inputs: Any, matrix: Any, **options: Any) -> Tensor | None:
    if options or not _are_plain_float32(matrix) or matrix.ndim != 2 or not _suits_onednn(inputs, matrix.T, bias):
        return None
    return linear(inputs, matrix.T, bias)


def _matmul(inputs: Any, matrix: Any, **options: Any) -> Tensor | None:
    return _addmm(None, inputs, matrix, **options)


def _grouped_mm(inputs: Any, matrices: Any, offs: Any = None, **options: Any) -> Tensor | None:
    """The experts of a mixture. Each matrix takes the rows up to its offset."""
    if offs is None or any(value is not None for value in options.values()) or torch.is_grad_enabled():
        return None
    if not _are_plain_float32(inputs, matrices) or (inputs.ndim, matrices.ndim) != (2, 3) or offs[-1] != len(inputs):
        return None
    groups = inputs.tensor_split(offs[:-1].tolist())
    return torch.cat([linear(rows, matrix.T) for rows, matrix in zip(groups, matrices, strict=True)])


def _attention(query: Any, key: Any, value: Any, *more: Any, **options: Any) -> Tensor | None:
    scale, has_groups = options.pop("scale", None), options.pop("enable_gqa", False)
    if more or options.pop("attn_mask", None) is not None or not options.pop("is_causal", False):
        return None
    if any(options.values()) or torch.is_grad_enabled() or not _are_plain_float32(query, key, value):
        return None
    if query.ndim != 4 or key.shape[:3] != value.shape[:3] or query.shape[::2] != key.shape[::2]:
        return None
    if not MIN_ATTENTION <= query.shape[2] <= MAX_ATTENTION:
        return None
    if query.shape[1] % key.shape[1] if has_groups else query.shape != key.shape:
        return None
    return _causal_attention(query * (query.shape[3] ** -0.5 if scale is None else scale), key, value)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention for a block of queries at a time, against only the keys up to that block.

    The shapes are [windows, heads, tokens, width]. Heads that share their keys go through one product.
    """
    windows, heads, tokens, width = query.shape
    key_heads = key.shape[1]
    group = heads // key_heads
    step = max(64, ATTENTION_ROWS // group // 64 * 64)
    is_later = torch.full((step, step), -torch.inf, dtype=query.dtype, device="cpu").triu_(1)
    is_later = is_later.repeat_interleave(group, 0)
    queries = query.unflatten(1, (key_heads, group)).transpose(2, 3)
    output = query.new_empty(windows, tokens, key_heads, group, value.shape[3])
    for window in range(windows):
        for head in range(key_heads):
            rows, keys, values = (one[window, head].contiguous() for one in (queries, key, value))
            for first in range(0, tokens, step):
                stop = min(first + step, tokens)
                scores = onednn_linear(rows[first:stop].view(-1, width), keys[:stop])
                scores[:, first:].add_(is_later[: len(scores), : stop - first])
                mixed = onednn_linear(torch.softmax(scores, 1, out=scores), values[:stop].T)
                output[window, first:stop, head] = mixed.view(stop - first, group, -1)
    return output.flatten(2, 3).transpose(1, 2)


_STAND_INS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    getattr(torch, "_grouped_mm", None): _grouped_mm,
    functional.scaled_dot_product_attention: _attention,
}


class _OneDnnMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if stand_in := _STAND_INS.get(func):
            try:
                result = stand_in(*args, **kwargs)
            except TypeError:  # the arguments are given in another way, such as by name
                result = None
            if result is not None:
                return result
        return func(*args, **kwargs)
