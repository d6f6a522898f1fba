"""The running softmax as a Triton kernel, which reads each logit once. A program takes one row of a block.

The kernel leaves the product to torch, which is fast on every card with no tile sizes to tune.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.scoring.softmax import Softmax

STEP, WARPS = 2048, 8  # logits of a row that are loaded at once, and the warps that share them


class KernelSoftmax(Softmax):
    def __init__(self, targets: Tensor, argmax: bool) -> None:
        super().__init__(targets.contiguous(), argmax)
        self._best = torch.zeros_like(self.targets) if self.best is None else self.best

    def add(self, block: Tensor, start: int) -> None:
        self._launch(block, self, block, start)

    def add_beside(self, block: Tensor, other: Softmax, other_block: Tensor, start: int) -> None:
        assert isinstance(other, KernelSoftmax)
        self._launch(block, other, other_block, start)

    def _launch(self, block: Tensor, other: "KernelSoftmax", other_block: Tensor, start: int) -> None:
        with torch.cuda.device_of(block):
            add_rows[(len(block),)](
                *self._arguments(block),
                *other._arguments(other_block),
                self.gaps,
                self.targets,
                start,
                block.shape[1],
                PAIRED=other is not self,
                STEP=STEP,
                num_warps=WARPS,
            )

    def _arguments(self, block: Tensor) -> tuple[Tensor | int, ...]:
        block = block if block.stride(1) == 1 else block.contiguous()
        return block, block.stride(0), self.peak, self.total, self.chosen, self._best


@triton.jit
def add_rows(
    logits: tl.tensor,
    stride: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    chosen: tl.tensor,
    bests: tl.tensor,
    other_logits: tl.tensor,
    other_stride: tl.tensor,
    other_peaks: tl.tensor,
    other_totals: tl.tensor,
    other_chosen: tl.tensor,
    other_bests: tl.tensor,
    gaps: tl.tensor,
    targets: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    PAIRED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    other_logits += row * other_stride
    peak, total, best = tl.load(peaks + row), tl.load(totals + row), tl.load(bests + row)
    other_peak, other_total = tl.load(other_peaks + row), tl.load(other_totals + row)
    other_best, gap = tl.load(other_bests + row), tl.load(gaps + row)
    for first in range(0, width, STEP):
        columns = first + tl.arange(0, STEP)
        values = tl.load(logits + columns, columns < width, float("-inf")).to(tl.float32)
        peak, total, best, weights, shrink = _absorb(values, start + first, peak, total, best)
        if PAIRED:
            others = tl.load(other_logits + columns, columns < width, float("-inf")).to(tl.float32)
            other_peak, other_total, other_best, _, _ = _absorb(
                others, start + first, other_peak, other_total, other_best
            )
            gap = gap * shrink + tl.sum(tl.where(weights > 0, weights * (values - others), 0.0), 0)
    target = tl.load(targets + row) - start
    has_target = (target >= 0) & (target < width)
    tl.store(peaks + row, peak)
    tl.store(totals + row, total)
    tl.store(bests + row, best)
    tl.store(chosen + row, tl.load(logits + target, has_target, 0.0).to(tl.float32), has_target)
    if PAIRED:
        tl.store(other_peaks + row, other_peak)
        tl.store(other_totals + row, other_total)
        tl.store(other_bests + row, other_best)
        tl.store(other_chosen + row, tl.load(other_logits + target, has_target, 0.0).to(tl.float32), has_target)
        tl.store(gaps + row, gap)


@triton.jit
def _absorb(values: tl.tensor, first_id: tl.tensor, peak: tl.tensor, total: tl.tensor, best: tl.tensor) -> tuple:
    top, column = tl.max(values, 0, return_indices=True)
    best = tl.where(top > peak, (first_id + column).to(tl.int64), best)
    new_peak = tl.maximum(peak, top)
    weights, shrink = tl.exp(values - new_peak), tl.exp(peak - new_peak)
    return new_peak, total * shrink + tl.sum(weights, 0), best, weights, shrink
