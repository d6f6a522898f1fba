"""From final hidden states to losses, a block of the vocabulary at a time, so that whole logits never exist."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn

from stages.scoring.cpu_products import linear
from stages.scoring.softmax import Softmax
from stages.util.libraries import without_autocast

# Positions taken at once, and logits in a block. On a CPU a block stays in cache; on a GPU it fills the device.
CPU_BLOCK = (1024, 2**20)
GPU_BLOCK = (8192, 2**26)
WHOLE_LOGITS = 2**25  # the most that a head which cannot be cut into blocks is asked for at once
DIRECT_DEVICES = ("cuda",)
TOLERANCE = 2e-4  # of a trial product, which rounding to half precision would move by over ten times as much


@dataclass(frozen=True)
class Head:
    """Logits are `cap * tanh(scale * x / cap)`, where `x` is the states through `weight` and `bias`, or `module`.

    With neither, the states are logits already.
    """

    width: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    module: nn.Module | None = None
    scale: float = 1.0
    cap: float | None = None
    exact: bool = False  # whether the product with `weight` is kept in float32, and not rounded to the weight's type
    max_logits: int = sys.maxsize  # in a block, on a device that has little memory left

    def blocks(self, states: Tensor, edges: list[int]) -> Iterator[Tensor]:
        """The logits between each two of `edges`, up to the head's width. The caller may overwrite them."""
        spans = [slice(start, stop) for start, stop in pairwise(edges) if stop <= self.width]
        if self.weight is None:
            whole = states if self.module is None else self.module(states[None])[0].to(states.device)
            return (self.finish(whole[:, span]) for span in spans)
        states = states.to(self.weight.dtype)
        return (self.finish(self._product(states, span)) for span in spans)

    def logits(self, states: Tensor) -> Tensor:
        return next(self.blocks(states, [0, self.width]))

    def finish(self, block: Tensor) -> Tensor:
        if self.scale != 1:
            block = block.mul_(self.scale)
        return block.div_(self.cap).tanh_().mul_(self.cap) if self.cap else block

    def _product(self, states: Tensor, span: slice) -> Tensor:
        assert self.weight is not None
        weight = self.weight[span].to(states.device)  # an offloaded head stays in RAM
        bias = None if self.bias is None else self.bias[span].to(states.device)
        if not self.exact:
            return linear(states, weight, bias)
        with without_autocast(states.device.type):
            if weight.itemsize > 2:
                return linear(states, weight, bias)
            product = float32_product(states, weight.T)
            return product if bias is None else product.add_(bias)


def losses(
    head: Head,
    states: Tensor,
    targets: Tensor,
    accuracy: bool,
    route: type[Softmax] = Softmax,
    choices: Tensor | None = None,
) -> Iterator[dict[str, Tensor]]:
    """`nll`, and `correct` if asked, for successive runs of the positions. `agree` compares with `choices`."""
    for rows, edges in _tiles(states, head):
        softmax = route(targets[rows], accuracy)
        for start, block in zip(edges, head.blocks(states[rows], edges), strict=False):
            softmax.add(block, start)
        arrays = {"nll": softmax.nll}
        if softmax.best is not None:
            arrays["correct"] = softmax.best == targets[rows]
            if choices is not None:
                arrays["agree"] = softmax.best == choices[rows]
        yield arrays


def compared(
    head: Head,
    states: Tensor,
    reference_head: Head,
    reference_states: Tensor,
    targets: Tensor,
    route: type[Softmax] = Softmax,
) -> Iterator[dict[str, Tensor]]:
    """Yield the losses of the model and of the reference, and KL(reference || model).

    Each loss is over its model's whole vocabulary. Where one is padded further, KL is over the ids that both have.
    """
    shared = min(head.width, reference_head.width)
    for rows, edges in _tiles(states, head, reference_head):
        model, reference = route(targets[rows], True), route(targets[rows], True)
        blocks, reference_blocks = (
            head.blocks(states[rows], edges),
            reference_head.blocks(reference_states[rows], edges),
        )
        for start in edges[: edges.index(shared)]:
            reference.add_beside(next(reference_blocks), model, next(blocks), start)
        kl = reference.kl(model)
        for softmax, rest in ((model, blocks), (reference, reference_blocks)):
            for start, block in zip(edges[edges.index(shared) :], rest, strict=False):
                softmax.add(block, start)
        assert model.best is not None and reference.best is not None
        yield {
            "nll": model.nll,
            "correct": model.best == targets[rows],
            "reference_nll": reference.nll,
            "reference_correct": reference.best == targets[rows],
            "kl": kl.clamp_min(0),
            "agree": model.best == reference.best,
        }


def _tiles(states: Tensor, *heads: Head) -> Iterator[tuple[slice, list[int]]]:
    """Even runs of positions, each with the edges of its vocabulary blocks."""
    most, size = CPU_BLOCK if states.is_cpu else GPU_BLOCK
    widths, room = [head.width for head in heads], min(head.max_logits for head in heads)
    size = min(size, room)
    if any(head.module is not None for head in heads):
        most = min(most, max(1, min(max(WHOLE_LOGITS, size), room) // max(widths)))
    runs = math.ceil(len(states) / most)
    step = math.ceil(len(states) / runs)
    # A block's rows of the head may be copied, to widen or to upload them, so they are bounded as its logits are.
    hidden = max((head.weight.shape[1] for head in heads if head.weight is not None), default=0)
    block_width = max(64, size // max(step, hidden) // 64 * 64)  # a multiple of 64, which matrix kernels prefer
    edges = sorted({*range(0, max(widths), block_width), *widths})
    for first in range(0, len(states), step):
        yield slice(first, first + step), edges


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply half-precision matrices into float32, in a GPU's half-precision units where torch allows that."""
    if left.device.type in DIRECT_DEVICES and _multiplies_directly(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    return linear(left.float(), right.T.float())


@cache
def _multiplies_directly(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `mm` takes `out_dtype` here. It does from torch 2.8 on, except on some old cards and ROCm builds."""
    left, right = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    try:
        found = torch.mm(left.to(device), right.to(device).T, out_dtype=torch.float32)
    except (TypeError, RuntimeError):
        return False
    return torch.allclose(found.cpu().double(), left.double() @ right.double().T, rtol=0, atol=TOLERANCE)
