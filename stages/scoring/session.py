"""What the scorer needs from a model: a session that turns windows into per-token arrays."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stages.messages import UserError
from stages.scoring.batches import input_lengths
from stages.scoring.run_options import ResolvedOptions
from stages.util.executor import Arrays
from stages.util.ragged import Ragged
from stages.windows.plan import Plan


@dataclass(frozen=True)
class Sampling:
    """How to answer a job's windows, which are then prompts."""

    seed: int
    max_tokens: int  # in a reply
    stop_ids: tuple[int, ...]  # those in the loaded model's configs end a reply too

    def generators(self, prompts: list[np.ndarray], numbers: np.ndarray) -> list[np.random.Generator]:
        """A generator for each prompt, so that its reply does not depend on its batch."""
        pairs = zip(prompts, numbers.tolist(), strict=True)
        return [np.random.default_rng([self.seed, number, zlib.crc32(prompt.data)]) for prompt, number in pairs]


@dataclass(frozen=True)
class Job:
    """What a model is asked to score, and how."""

    ids: Ragged
    plan: Plan
    seqlen: int
    vocab_size: int  # the tokenizer's
    options: ResolvedOptions = field(default_factory=ResolvedOptions)
    device: str | None = None  # None: CUDA if present; "auto": every GPU, then RAM, then disk
    batch_size: int | None = None
    max_memory: int | None = None  # bytes that the model may take on its device; None for what is free
    gpu_layers: int | None = None  # llama.cpp's -ngl; None for as many as fit
    cpu_moe: int | None = None  # its --n-cpu-moe
    accuracy: bool = False  # whether to record if each token was the model's first choice
    has_choices: bool = False  # neighbouring windows then start alike
    reference: Path | None = None  # the folder that `write_reference` wrote
    sampling: Sampling | None = None
    title: str = "Scoring"  # of the progress bar


@dataclass(kw_only=True)
class RunFacts(ResolvedOptions):
    """How a model was really run, and its size."""

    device: str
    fused: bool = False
    transformers_version: str | None = None
    placement: str | None = None  # what llama.cpp put on a GPU
    size_bytes: int | None = None
    parameters: int | None = None
    sparsity: float | None = None
    notes: list[str] = field(default_factory=list)  # warnings for the user


class Session(ABC):
    """A loaded model with its job. `windows` are indices into the job's plan, as `in_order` gives them."""

    job: Job
    facts: RunFacts
    part_tokens: int  # how many tokens it should be given at once. Finished parts survive a kill

    def in_order(self, windows: np.ndarray) -> np.ndarray:
        """Sort a part's windows for this session. With the longest first, batches need little padding."""
        return windows[np.argsort(-input_lengths(self.job.plan[windows]), kind="stable")]

    @abstractmethod
    def score(self, windows: np.ndarray) -> Arrays:
        """An entry for each scored token: `nll`, and `correct` if the job asks for accuracy.

        With a reference there are also `reference_nll`, `reference_correct`, `kl` and `agree`.
        """

    def export_head(self) -> Arrays:
        """What turns `states` back into logits, for a model that serves as the reference."""
        raise UserError("This model does not give its whole distribution, so it cannot be the reference.")

    def states(self, windows: np.ndarray) -> np.ndarray:
        """A row for each scored token, for a model that serves as the reference."""
        raise NotImplementedError

    def sample(self, windows: np.ndarray) -> list[list[int]]:
        """A reply to each window, for a model whose `can_sample` says so."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (most kinds start nothing)
        """Stop any program that the session started."""


def check_vocabulary(model_size: int, tokenizer_size: int, largest_id: int) -> None:
    """Refuse ids that the model lacks.

    The sizes may differ, since models pad their tables and tokenizers gain tokens.
    """
    padding = max(1024, model_size // 5)
    if largest_id >= model_size or not model_size - padding <= tokenizer_size <= model_size * 1.01 + 8:
        raise UserError(
            f"The tokenizer does not match the model: it has {tokenizer_size:,} tokens and gave ids up to "
            f"{largest_id:,}, but the model's vocabulary has {model_size:,}. Set `tokenizer` to the model's own."
        )


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception of its own. cuBLAS, the CPU's allocator and MPS raise RuntimeError.
    signs = ("out of memory", "can't allocate memory", "alloc_failed", "invalid buffer size")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
