"""What the scorer needs from a runtime: torch, llama.cpp or a plain function."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stages.messages import UserError
from stages.ragged import Ragged
from stages.scoring.context import Context, context_of
from stages.windows.plan import Plan

if TYPE_CHECKING:
    from torch import Tensor

    from stages.scoring.head import Head

ENGINES = ("llama_cpp", "transformers")  # for a GGUF file
LOGITS = ("float32", "model")

# Loading changes state that all threads share, such as torch's default dtype, so one model loads at a time.
LOADING = threading.RLock()

# Takes states, their targets, and which of the windows' scored tokens they are.
Reducer = Callable[["Tensor", "Tensor", slice], Iterable[dict[str, "Tensor"]]]


@dataclass(frozen=True)
class Job:
    """What a model is asked to score."""

    ids: Ragged
    plan: Plan
    seqlen: int
    vocab_size: int  # the tokenizer's
    batch_size: int | None = None
    logits: str = "float32"


@dataclass
class RunFacts:
    """How a model was really run."""

    dtype: str | None  # None where the runtime does not say
    device: str
    fused: bool = False
    logits: str = "float32"
    parameters: int | None = None
    engine_build: str | None = None
    kv_cache: str | None = None
    flash_attention: bool | None = None
    notes: list[str] = field(default_factory=list)  # warnings for the user


class Session(ABC):
    """A loaded model. It gives a state for each scored token, which its `head` turns into logits."""

    head: "Head"
    facts: RunFacts
    reference_head: "Head | None" = None  # kept on the device from one part to the next
    softmax: Any = None  # the scorer's `SoftmaxRoute`

    @abstractmethod
    def run(self, windows: Plan, reduce: Reducer) -> dict[str, "Tensor"]:
        """Run `windows`, which must be longest first, and return the outputs of `reduce` for them on the CPU."""


class Engine(ABC):
    """A model and the runtime for it, before anything is loaded."""

    stays_here = False  # whether it lives in this process. Otherwise a Ray worker is sent this, and loads it itself
    device: str | None = None

    @property
    @abstractmethod
    def on_gpu(self) -> bool: ...

    @abstractmethod
    def config(self) -> Any:
        """A transformers config, a mapping with the same keys, or None."""

    def context(self) -> Context:
        return context_of(self.config())

    @abstractmethod
    def start(self, job: Job) -> Session: ...


def check_vocabulary(model_size: int, tokenizer_size: int, largest_id: int) -> None:
    """The sizes need not be equal: models pad their tables, and tokenizers gain tokens that no text uses."""
    padding = max(1024, model_size // 5)
    if largest_id >= model_size or not model_size - padding <= tokenizer_size <= model_size * 1.01 + 8:
        raise UserError(
            f"The tokenizer does not match the model: it has {tokenizer_size:,} tokens and gave ids up to "
            f"{largest_id:,}, but the model's vocabulary has {model_size:,}. Set `tokenizer` to the model's own."
        )


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception of its own; cuBLAS and the CPU's raise RuntimeError.
    signs = ("out of memory", "can't allocate memory", "alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
