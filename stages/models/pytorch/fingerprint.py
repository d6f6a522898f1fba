"""Digests of a model in memory: a strong one that can be a cache key, and a quick one that only names a row."""

import hashlib
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from stages.messages import UserError
from stages.models.context import context_of
from stages.models.pytorch.forward import evaluating, input_size, keeping_rope, own_logits
from stages.models.pytorch.hub_kernels import kernels_in
from stages.models.pytorch.network import split
from stages.models.pytorch.plain import hooks, is_library_code, runs_only_library_code
from stages.models.pytorch.size import stored_values
from stages.scoring.devices import devices_of, offloaded_weight

_SHORT_PROBE = 8  # tokens
_NOT_STATE = re.compile(  # the weights, and what only loading, placing, training or the last input sets
    "^(training|name_or_path|_parameters|_buffers|_modules|hf_device_map|_cos_cached|_sin_cached)$"
    "|hook|_device$|_weights_keys|_initialized"
)
_FUNCTIONS = (FunctionType, MethodType, partial)
_CHECKSUM_BLOCK = 1 << 24  # bytes summed at once


def fingerprint(model: nn.Module, seqlen: int) -> str | None:
    """A cache key from the model's structure, weights and other state, and its output on random tokens.

    What a library's code does follows from that state, so one token is enough. Other code may act only late in a
    window, so it runs on `seqlen`. A hook may act on some inputs alone, or change between calls, so it gives None.
    """
    if hooks(model):
        return None
    context_of(getattr(model, "config", None)).check(seqlen)
    outputs = _probe(model, 1 if runs_only_library_code(model) else seqlen)
    digest = xxh3_128(_structure(model) + _precision_settings() + " ".join(kernels_in(model)).encode())
    for tensor in chain(_weights(model), _other_state(model), _values_in_own_code(model), outputs):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(_bytes_of(tensor).cpu().numpy().data)
    return digest.hexdigest()


def checksum(model: nn.Module) -> str:
    """A quick fingerprint that tells apart the models of one process, and a model before and after an edit.

    The weights are summed on their own device, which is far quicker than hashing them.
    """
    context = context_of(getattr(model, "config", None)).tokens
    outputs = _probe(model, min(context or _SHORT_PROBE, _SHORT_PROBE))  # first, since it may unpack the weights
    digest = hashlib.sha256(_structure(model) + repr(hooks(model)).encode())
    for tensor in chain(_weights(model), _other_state(model), _values_in_own_code(model), outputs):
        data = _bytes_of(tensor)
        words = data.view(torch.int32) if len(data) % 4 == 0 and data.storage_offset() % 4 == 0 else data
        sums = [int(block.sum(dtype=words.dtype)) for block in words.split(_CHECKSUM_BLOCK // 4)]
        digest.update(repr(sums).encode())
    return digest.hexdigest()


def function_checksum(module: nn.Module, function: Any) -> str:
    """A function has no weights to read. This takes its logits on a few ids, and the plain values that it refers to."""
    with evaluating(module):
        logits = own_logits(module, torch.arange(_SHORT_PROBE)[None])
    return hashlib.sha256(_bytes_of(logits).cpu().numpy().tobytes() + repr(_values_of(function)).encode()).hexdigest()


def _values_in_own_code(model: nn.Module) -> Iterator[Tensor]:
    """What code outside the libraries refers to, such as a window's width in a closure. It may act only late."""
    forwards = dict.fromkeys(type(layer).forward for layer in model.modules())
    held = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, _FUNCTIONS))
    yield _spelled([_values_of(function) for function in (*forwards, *held) if not is_library_code(function)])


def _values_of(function: Any, depth: int = 3) -> list[Any]:
    """A callable's code, and the numbers and texts among its defaults, closure, globals and attributes."""
    if isinstance(function, partial):
        found = [function.func, function.args, function.keywords]
    elif isinstance(function, MethodType):
        found = [function.__func__, getattr(function.__self__, "__dict__", {})]
    elif not isinstance(function, FunctionType):
        found = [type(function).__call__, getattr(function, "__dict__", {})]
    elif is_library_code(function):
        return []
    else:
        code, variables = function.__code__, inspect.getclosurevars(function)
        found = [code.co_code, code.co_consts, function.__defaults__, function.__kwdefaults__]
        found += [dict(variables.nonlocals), dict(variables.globals)]
    leaves = list(_leaves(found))
    inner = [_values_of(one, depth - 1) for one in leaves if depth and isinstance(one, _FUNCTIONS)]
    return [one for one in leaves if isinstance(one, int | float | str | bytes)] + inner


def _precision_settings() -> bytes:
    """torch's global settings that change how products round. The probe may be too small for them to act on."""
    from torch.backends import cuda, cudnn, mkldnn

    found = []
    for owner in (cuda.matmul, cudnn, getattr(mkldnn, "matmul", None)):
        for name in ("allow_tf32", "fp32_precision", "allow_fp16_accumulation"):
            with suppress(AttributeError, AssertionError, RuntimeError):  # each version of torch has some of them
                found.append(getattr(owner, name))
    with suppress(RuntimeError):
        found.append(torch.get_float32_matmul_precision())
    return repr(found).encode()


def _structure(model: nn.Module) -> bytes:
    config: Any = getattr(model, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else {}
    settings.pop("_name_or_path", None)
    return repr([model, sorted(settings.items()), list(model.state_dict())]).encode()


def _weights(model: nn.Module) -> Iterator[Tensor]:
    for name, value in model.state_dict().items():
        if isinstance(value, Tensor) and value.is_meta:
            owner, _, leaf = name.rpartition(".")
            value = offloaded_weight(model.get_submodule(owner), leaf)
        for item in stored_values(value):
            if isinstance(item, Tensor):
                yield item.dequantize() if item.is_quantized else item
            else:
                yield _spelled(item)


def _other_state(model: nn.Module) -> Iterator[Tensor]:
    """What a state dict leaves out, such as rotary frequencies, a sliding window's width and an adapter's scale."""
    config = getattr(model, "config", None)
    for layer in model.modules():
        buffers = {name: layer._buffers.get(name) for name in sorted(layer._non_persistent_buffers_set)}
        attributes = {name: value for name, value in sorted(vars(layer).items()) if not _NOT_STATE.search(name)}
        own = {name: value for name, value in attributes.items() if value is not config and not callable(value)}
        values = list(_leaves(buffers | own))
        yield _spelled([value for value in values if isinstance(value, int | float | str | torch.dtype | None)])
        yield from (value for value in values if isinstance(value, Tensor) and not value.is_meta)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = [item for item in value.items() if item[0] != "_name_or_path"]
    elif isinstance(value, set):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif hasattr(value, "model_type") and hasattr(value, "to_dict"):  # a config of the layer's own
        yield from _leaves(value.to_dict())
    else:
        yield value


def _spelled(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(repr(value).encode()), dtype=torch.uint8)


def _bytes_of(tensor: Tensor) -> Tensor:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    dense = dense if dense.is_contiguous() else dense.cpu()  # a GPU may have no room for the copy
    return dense.contiguous().reshape(-1).view(torch.uint8)


def _probe(model: nn.Module, length: int) -> list[Tensor]:
    """The model's final states on seeded random tokens, and its logits for the last. For a few, all its logits."""
    vocab_size = input_size(model) or 2
    ids = torch.from_numpy(np.random.default_rng(0).integers(vocab_size, size=length)).to(devices_of(model)[0])
    try:
        with evaluating(model), keeping_rope(model):
            if length <= _SHORT_PROBE:
                return [own_logits(model, ids[None])]
            network = split(model, ids[:_SHORT_PROBE], vocab_size)
            states = network.states(ids[None])[0]
            return [states, network.head.logits(states[-1:].to(network.head_device, copy=True))]
    except IndexError:
        raise UserError(f"{type(model).__name__} cannot take a window of {length} tokens. Lower seqlen.") from None
