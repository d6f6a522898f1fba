"""The base of every session that has logits: it gives a state for each scored token, and a head that makes logits."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from stages.messages import UserError, say
from stages.scoring.batches import token_indices
from stages.scoring.head import Head, compared, losses
from stages.scoring.reference import Reference, as_array
from stages.scoring.session import Session, is_out_of_memory
from stages.scoring.softmax import Softmax
from stages.util.executor import Arrays
from stages.windows.plan import Plan

# Tokens times weights in a part: about twenty seconds' work for two cores, or for a small GPU.
CPU_PART, GPU_PART = 12 * 10**11, 4 * 10**14
MAX_PART_TOKENS = 2**17
_ASSUMED_PARAMETERS = 10**8  # of a model that does not say

# Takes states, their targets, and which of the windows' scored tokens they are.
Reducer = Callable[[Tensor, Tensor, slice], Iterable[dict[str, Tensor]]]
KERNEL_DEVICES = ("cuda",)
MIN_LOGITS = 2**34  # in a run; for fewer, starting Triton would take longer than the kernel saves
TOLERANCE = 1e-4

Pieces = list[dict[str, Tensor]]


class SoftmaxRoute:
    """Chooses, for one session, between torch's softmax and the Triton kernel, which must first agree with torch."""

    def __init__(self, logits: int) -> None:
        self._may_use_kernel = logits >= MIN_LOGITS and find_spec("triton") is not None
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
            self._give_up("gives other values than torch here")
        return plain

    def _give_up(self, reason: str) -> None:
        self._may_use_kernel = False
        say(f"The softmax kernel {reason}, so torch's own operations are used.")


class LogitsSession(Session):
    head: Head
    holds_reference_head = True  # on the device; if not, that head stays in RAM and is uploaded a block at a time
    _reference_head: Head | None = None  # kept from one part to the next

    @abstractmethod
    def run(self, windows: Plan, reduce: Reducer) -> dict[str, Tensor]:
        """Run `windows`, in their order, and return the outputs of `reduce` for them on the CPU."""

    @property
    def part_tokens(self) -> int:  # type: ignore[override]
        work = CPU_PART if self.facts.device == "cpu" else GPU_PART
        return min(MAX_PART_TOKENS, work // (self.facts.parameters or _ASSUMED_PARAMETERS))

    def score(self, windows: np.ndarray) -> Arrays:
        plan, reference = self.job.plan, self._reference
        stored = reference.reader(token_indices(plan, windows)) if reference else None

        def reduce(states: Tensor, targets: Tensor, tokens: slice) -> list[dict[str, Tensor]]:
            if reference is None or stored is None:
                return self._softmax.run(partial(losses, self.head, states, targets, self.job.accuracy), states.device)
            place = states.device if self.holds_reference_head else torch.device("cpu")
            self._reference_head = self._reference_head or reference.head(place)
            theirs = stored.take(tokens, states.device)
            work = partial(compared, self.head, states, self._reference_head, theirs, targets)
            return self._softmax.run(work, states.device)

        arrays = {name: values.numpy() for name, values in self.run(plan[windows], reduce).items()}
        self._check_finite(np.isfinite(arrays["nll"]), windows, "The loss", "dtype", self.facts.dtype)
        if reference:
            finite, dtype = np.isfinite(arrays["reference_nll"]), reference.facts["dtype"]
            self._check_finite(finite, windows, "The reference's loss", "reference_dtype", dtype)
            if not np.isfinite(arrays["kl"]).all():
                raise UserError(
                    "The KL divergence is not finite: the model rules out a token that the reference allows. "
                    "Mask the same ids in both, or score without a reference."
                )
        return arrays

    def export_head(self) -> Arrays:
        head = self.head if self.head.weight is not None else Head(self.head.width)
        matrices = {name: as_array(m) for name, m in (("weight", head.weight), ("bias", head.bias)) if m is not None}
        facts = {"width": head.width, "scale": head.scale, "cap": head.cap, "exact": head.exact}
        return matrices | {"head": np.array(json.dumps(facts))}

    def states(self, windows: np.ndarray) -> np.ndarray:
        def reduce(states: Tensor, targets: Tensor, _: slice) -> Iterator[dict[str, Tensor]]:
            states = self.head.logits(states) if self.head.weight is None else states
            yield {"states": states, "finite": states.amax(1).isfinite()}  # a logit may be minus infinity

        result = self.run(self.job.plan[windows], reduce)
        finite = result["finite"].numpy()
        self._check_finite(finite, windows, "The reference's output", "reference_dtype", self.facts.dtype)
        return as_array(result["states"])

    @cached_property
    def _reference(self) -> Reference | None:
        return Reference.open(self.job.reference, self.job.plan) if self.job.reference else None

    @cached_property
    def _softmax(self) -> SoftmaxRoute:
        return SoftmaxRoute(int(self.job.plan.scored.sum()) * self.head.width * (2 if self.job.reference else 1))

    def _check_finite(self, finite: np.ndarray, windows: np.ndarray, what: str, key: str, dtype: str | None) -> None:
        """`finite` has an entry for each scored token of `windows`. `key` is the key that sets this dtype."""
        if not finite.all():
            window = np.repeat(windows, self.job.plan.scored[windows])[~finite].min()
            advice = f"It ran in {dtype}: set {key}=float32." if "16" in str(dtype) else "Check the weights."
            raise UserError(f"{what} is not finite in window {window} (counting from 0). {advice}")


def _agree(found: Pieces, expected: Pieces) -> bool:
    return all(
        torch.allclose(ours[name].float(), plain[name].float(), TOLERANCE, TOLERANCE, equal_nan=True)
        for ours, plain in zip(found, expected, strict=True)
        for name in plain
    )
