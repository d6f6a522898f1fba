"""Digests of a model in memory: a strong one that can be a cache key, and a quick one that only names a row."""

import hashlib
from collections.abc import Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stages.messages import UserError
from stages.scoring.context import check_context, context_of
from stages.scoring.devices import devices_of
from stages.scoring.network import evaluating, input_size, split

_SHORT_PROBE = 8  # tokens
_CHECKSUM_BLOCK = 1 << 24  # bytes summed at once
# Their hooks move or record tensors, or compile the model, and change no value.
_TRUSTED_PACKAGES = ("accelerate.", "transformers.utils.", "torch._dynamo.")


def fingerprint(model: nn.Module, seqlen: int) -> str | None:
    """A cache key from the model's structure, its weights, and its output on one window of `seqlen` random tokens.

    A hook is Python code that may act on any input or change between calls, so a model with one gives None.
    """
    if _hooks(model):
        return None
    check_context(getattr(model, "config", None), seqlen)
    digest = hashlib.sha256(_structure(model))
    for tensor in (*_weights(model), *_probe(model, seqlen)):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(_bytes_of(tensor).cpu().numpy().data)
    return digest.hexdigest()


def checksum(model: nn.Module) -> str:
    """Tells apart the models of one process, and a model from itself before an edit.

    The weights are summed on their own device, which is far quicker than hashing them.
    """
    digest = hashlib.sha256(_structure(model) + repr(_hooks(model)).encode())
    context = context_of(getattr(model, "config", None)).tokens
    probe_length = _SHORT_PROBE if context is None else min(context, _SHORT_PROBE)
    for tensor in (*_weights(model), *_probe(model, probe_length)):
        data = _bytes_of(tensor)
        words = data.view(torch.int32) if len(data) % 4 == 0 and data.storage_offset() % 4 == 0 else data
        sums = [int(block.sum(dtype=words.dtype)) for block in words.split(_CHECKSUM_BLOCK // 4)]
        digest.update(repr(sums).encode())
    return digest.hexdigest()


def _structure(model: nn.Module) -> bytes:
    config: Any = getattr(model, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else {}
    settings.pop("_name_or_path", None)
    return repr([model, sorted(settings.items()), list(model.state_dict())]).encode()


def _hooks(model: nn.Module) -> list[tuple[str, int]]:
    """The layer and identity of each forward hook and replaced `forward` that could change the model's output."""
    registry = torch.nn.modules.module
    found = [("", registry._global_forward_hooks | registry._global_forward_pre_hooks)]
    for name, layer in model.named_modules():
        hooks = {**layer._forward_hooks, **layer._forward_pre_hooks}
        # accelerate replaces `forward` to move tensors, and keeps the one that it calls as `_old_forward`.
        forward = vars(layer).get("_old_forward" if hasattr(layer, "_hf_hook") else "forward")
        if forward is not None and forward != MethodType(type(layer).forward, layer):
            hooks[id(forward)] = forward
        found.append((name, hooks))
    return [
        (name, identity)
        for name, hooks in found
        for identity, hook in hooks.items()
        if not _package_of(hook).startswith(_TRUSTED_PACKAGES)
    ]


def _package_of(function: Any) -> str:
    """Where the code lives. `__module__` would not do, since `functools.wraps` copies it to a user's wrapper."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _weights(model: nn.Module) -> Iterator[Tensor]:
    for name, value in model.state_dict().items():
        if isinstance(value, Tensor) and value.is_meta:  # offloaded by accelerate
            owner, _, leaf = name.rpartition(".")
            value = model.get_submodule(owner)._hf_hook.weights_map[leaf]  # type: ignore[union-attr,index]
        yield from _plain_tensors(value)


def _plain_tensors(value: Any) -> Iterator[Tensor]:
    """The ordinary tensors that an entry of a state dict is made of. Any other value is given as its `repr`."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from _plain_tensors(item)
    elif hasattr(value, "__tensor_flatten__"):
        yield from _plain_tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor):
        yield value.dequantize() if value.is_quantized else value
    else:
        yield torch.tensor(list(repr(value).encode()), dtype=torch.uint8)


def _bytes_of(tensor: Tensor) -> Tensor:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    return dense.contiguous().reshape(-1).view(torch.uint8)


def _probe(model: nn.Module, length: int) -> list[Tensor]:
    """The model's final states on seeded random tokens, and its logits for the last of them."""
    vocab_size = input_size(model) or 2
    ids = torch.from_numpy(np.random.default_rng(0).integers(vocab_size, size=length)).to(devices_of(model)[0])
    with evaluating(model):
        try:
            network = split(model, ids[:_SHORT_PROBE], vocab_size)
            states = network.states(ids[None])[0]
        except IndexError:
            raise UserError(f"{type(model).__name__} cannot take a window of {length} tokens. Lower seqlen.") from None
        last = states[-1:].to(network.head_device, copy=True)
        return [states, network.head.logits(last)]
