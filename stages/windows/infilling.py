"""GLM's blank infilling: a context that holds a mask token, then the piece that fills the blank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Infilling:
    """The special ids, and the model's way of numbering positions."""

    cls: int
    mask: int
    sop: int
    eos: int
    sentinel: int | None = None  # the piece's position, if it is not that of the mask
    block_positions: bool = True  # whether the piece's tokens count up from 1, or are all 1
    flat_positions: bool = False  # whether the row of block positions is left out

    def item(self, prompt: Sequence[int], answer: Sequence[int], length: int, *, eos: bool) -> dict[str, np.ndarray]:
        """One example, padded to `length`. `prompt` holds the mask. Targets are aligned with inputs: do not shift."""
        context = [self.cls, *prompt, self.eos] if eos else [self.cls, *prompt]
        piece = [self.sop, *answer[:-1]]
        padding = [0] * (length - len(context) - len(piece))
        blank = len(context) - 1 - context[::-1].index(self.mask) if self.sentinel is None else self.sentinel
        positions = [*range(len(context)), *[blank] * len(piece), *padding]
        in_block = range(1, len(piece) + 1) if self.block_positions else [1] * len(piece)
        before = [0] * len(context)
        columns = {
            "text": context + piece + [self.eos] * len(padding),
            "target": [*before, *answer, *padding],
            "attention_mask": len(context),  # the model sees all positions before this one from everywhere
            "loss_mask": before + [1] * len(answer) + padding,
            "position_id": positions if self.flat_positions else [positions, [*before, *in_block, *padding]],
        }
        return {name: np.array(column, np.int64) for name, column in columns.items()}
