"""Chooses between the plain softmax and its Triton kernel, which must first give the plain one's figures."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec

import torch
from torch import Tensor

from stages.messages import say
from stages.scoring.session import is_out_of_memory
from stages.scoring.softmax import Softmax

KERNEL_DEVICES = ("cuda",)
FEWEST_LOGITS = 2**34  # in a run; for fewer, starting Triton would take longer than the kernel saves
TOLERANCE = 1e-4

Pieces = list[dict[str, Tensor]]


class SoftmaxRoute:
    """The choice for one session."""

    def __init__(self, logits: int) -> None:
        self._may_use_kernel = logits >= FEWEST_LOGITS and find_spec("triton") is not None
        self._is_checked = False

    def run(self, work: Callable[[type[Softmax]], Iterable[dict[str, Tensor]]], device: torch.device) -> Pieces:
        """`work` with either route. The first batch takes both: the kernel first, since it overwrites no logits."""
        if not self._may_use_kernel or device.type not in KERNEL_DEVICES:
            return list(work(Softmax))
        try:
            from stages.scoring.softmax_kernel import KernelSoftmax

            pieces = list(work(KernelSoftmax))
        except Exception as error:  # Triton, its compilers and the driver each raise kinds of their own
            if is_out_of_memory(error):
                raise
            self._give_up(f"does not run here ({type(error).__name__})")
            return list(work(Softmax))
        if self._is_checked:
            return pieces
        plain = list(work(Softmax))
        self._is_checked = _agree(pieces, plain)
        if not self._is_checked:
            self._give_up("gives other figures than torch here")
        return plain

    def _give_up(self, reason: str) -> None:
        self._may_use_kernel = False
        say(f"The softmax kernel {reason}, so torch's own operations are used.")


def _agree(found: Pieces, expected: Pieces) -> bool:
    return all(
        torch.allclose(ours[name].float(), plain[name].float(), TOLERANCE, TOLERANCE, equal_nan=True)
        for ours, plain in zip(found, expected, strict=True)
        for name in plain
    )
