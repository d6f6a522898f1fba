"""The softmax of logits that come a block of the vocabulary at a time."""

import torch
from torch import Tensor


class Softmax:
    """A running log-sum-exp in float32, with the target's logit and, if asked, the best id."""

    def __init__(self, targets: Tensor, argmax: bool) -> None:
        self.targets = targets
        self.peak = torch.full_like(targets, torch.finfo(torch.float32).min, dtype=torch.float32)
        self.total = torch.zeros_like(self.peak)
        self.chosen = torch.zeros_like(self.peak)
        self.best = torch.zeros_like(targets) if argmax else None
        self.gaps = torch.zeros_like(self.peak)  # the sum of (these - another's) logits, weighted as in `total`

    def add(self, block: Tensor, start: int) -> None:
        """Take the logits of the ids from `start` on. The block may be overwritten."""
        self._add(block, start)

    def add_beside(self, block: Tensor, other: "Softmax", other_block: Tensor, start: int) -> None:
        """Add a block to each of the two, and their difference to `gaps`."""
        block, other_block = block.float(), other_block.float()
        gap = block - other_block
        other._add(other_block, start)
        weights, shrink = self._add(block, start)
        self.gaps = torch.addcmul(
            gap.mul_(weights).nansum(1), self.gaps, shrink
        )  # an id that is ruled out gives 0 * inf

    @property
    def nll(self) -> Tensor:
        return (self.peak - self.chosen) + self.total.log()

    def kl(self, other: "Softmax") -> Tensor:
        """KL(this || other), over the blocks that were added beside each other."""
        return self.gaps / self.total - (self.peak - other.peak) - (self.total / other.total).log()

    def _add(self, block: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Returns exp(block - peak), and the factor by which the new peak shrinks earlier sums."""
        columns = self.targets - start
        picked = block.gather(1, columns.clamp(0, block.shape[1] - 1)[:, None])[:, 0]
        self.chosen = torch.where(columns >= 0, picked.float(), self.chosen)
        if self.best is None:
            top = block.amax(1)
        else:
            top, best = block.max(1)
            self.best = torch.where(top > self.peak, best + start, self.best)
        peak = torch.maximum(self.peak, top.float())
        shrink = (self.peak - peak).exp_()
        shifted = block.sub_(peak[:, None]) if block.dtype == torch.float32 else (block - peak[:, None]).float()
        weights = shifted.exp_()
        self.peak, self.total = peak, torch.addcmul(weights.sum(1), self.total, shrink)
        return weights, shrink
