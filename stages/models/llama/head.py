"""A GGUF file's head in float32, and whether it turns llama.cpp's states into llama.cpp's logits.

A file can state a scale or a cap that llama.cpp does not apply, and some architectures change their logits in ways
that no file states. So a head is used only if it gives the build's own numbers.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stages.scoring.head import Head
from stages.util.gguf_file import Gguf

TOLERANCE = 0.03  # nats
_COLUMNS = 32


def file_head(file: Gguf) -> Head | None:
    weight = file.values("output.weight")
    weight = file.values("token_embd.weight") if weight is None else weight
    if weight is None:
        return None
    bias = file.values("output.bias")
    return Head(len(weight), torch.from_numpy(weight), None if bias is None else torch.from_numpy(bias), exact=True)


def closest_head(file: Gguf, head: Head, states: Tensor, errors: Callable[[Tensor], Tensor]) -> tuple[Head, float]:
    """The head with the scale and the cap that fit best, and its mean error. `errors` gives one for each row."""
    assert head.weight is not None
    if states.shape[1] != head.weight.shape[1]:
        return head, torch.inf
    products = [head.logits(rounded) for rounded in _roundings(states)]

    def error_of(candidate: Head) -> float:
        each = torch.stack([errors(candidate.finish(product.clone())) for product in products])
        return each.nan_to_num(torch.inf).amin(0).mean().item()

    scale = file.setting("logit_scale") or 1.0  # some architectures multiply by it, and others divide
    caps = dict.fromkeys([None, file.setting("final_logit_softcapping") or None])
    heads = [replace(head, scale=one, cap=cap) for one in dict.fromkeys([1.0, scale, 1 / scale]) for cap in caps]
    return min(((candidate, error_of(candidate)) for candidate in heads), key=lambda pair: pair[1])


def as_rounded(head: Head, states: Tensor, logits: Tensor) -> tuple[Tensor, float]:
    """Each state as llama.cpp rounded it to get these logits, and the mean error that is left in a sample of them."""
    assert head.weight is not None
    likeliest = logits[:: math.ceil(len(logits) / _COLUMNS)].argmax(1)
    columns = torch.cat([likeliest, torch.arange(0, head.width, math.ceil(head.width / _COLUMNS))])
    bias = None if head.bias is None else head.bias[columns]
    part = replace(head, width=len(columns), weight=head.weight[columns], bias=bias)
    roundings = _roundings(states)
    errors = torch.stack([(part.logits(one) - logits[:, columns]).abs().amax(1) for one in roundings])
    error, best = errors.nan_to_num(torch.inf).min(0)
    return torch.stack(roundings)[best, torch.arange(len(states))], error.mean().item()


def _roundings(states: Tensor) -> list[Tensor]:
    """The ways in which llama.cpp rounds a head's input. The head's type, the backend and the batch choose one."""
    found = [states, states.half().float(), states.bfloat16().float()]
    for block, scale_type in ((32, torch.float16), (256, torch.float32)):  # Q8_0 and Q8_K
        if states.shape[1] % block == 0:
            blocks = states.view(len(states), -1, block)
            largest = blocks.abs().amax(2, keepdim=True).clamp_min(1e-30)
            found.append(((blocks * (127 / largest)).round() * (largest / 127).to(scale_type)).view_as(states))
    return found
