"""Draws tokens from logits at temperature 1, in the same way under every engine."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stages.messages import UserError

_BLOCK = 256  # tokens of the vocabulary


def draw_tokens(logits: Tensor, generators: list[np.random.Generator]) -> list[int]:
    """A token for each row, by Gumbel noise: first a block of the vocabulary, and then a token in that block.

    Unlike a search of cumulative sums, this seldom changes with rounding. The two steps need few random numbers.
    """
    blocks = functional.pad(logits, (0, -logits.shape[1] % _BLOCK), value=-torch.inf).view(len(logits), -1, _BLOCK)
    noise = np.stack([generator.gumbel(size=blocks.shape[1] + _BLOCK) for generator in generators])
    of_blocks, of_tokens = torch.from_numpy(noise).to(logits).split([blocks.shape[1], _BLOCK], 1)
    best, block = (blocks.logsumexp(2) + of_blocks).max(1)
    if not best.isfinite().all():
        raise UserError("The model's output is not finite while it samples a reply. Run it in float32.")
    return (block * _BLOCK + (blocks[torch.arange(len(block)), block] + of_tokens).argmax(1)).tolist()
