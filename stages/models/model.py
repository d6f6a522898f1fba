"""The one interface through which a request and its stages use a model of any kind."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.scoring.last_model import Weights, load_unless_kept
from stages.scoring.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session
from stages.util.external import External, Pins
from stages.util.files import digest_of
from stages.util.worker import Process

WEIGHTS_HASH = "blake3"
_FILES_AT_ONCE = 4  # each is read by one thread, and hashed by all

# Loading changes state that all threads share, such as torch's default dtype, so one model loads at a time.
LOADING = threading.RLock()


@dataclass(frozen=True)
class Hardware:
    """Where a model will run."""

    device: str | None
    has_gpu: Callable[[], bool]  # asked only when needed, since it may import torch

    @property
    def is_gpu(self) -> bool:
        return self.has_gpu() if self.device in (None, "auto") else not str(self.device).startswith("cpu")


class Model(ABC):
    """A model before its weights are loaded. Unless it is in memory, it can be pickled and loaded elsewhere."""

    name: str  # what it is loaded by; empty for a model in memory that came from nowhere
    commit: str | None = None
    in_memory = False

    @property
    def label(self) -> str:
        """A short name for a result's definition."""
        return self.name if self.commit else Path(self.name).name

    @property
    def process(self) -> Process:
        return Process.CALLER if self.in_memory else Process.WITH_TORCH

    @property
    def runs_on_ray(self) -> bool:
        return not self.in_memory

    @property
    @abstractmethod
    def context(self) -> int | None:
        """The maximum number of tokens that the model's config states."""

    def token_config(self) -> dict[str, Any]:
        """`model_type`, `vocab_size`, `bos_token_id` and `eos_token_id` from the model's config, if there is one."""
        return {}

    @abstractmethod
    def weights(self, pins: Pins) -> External:
        """This model as a stage's input, keyed by the content of its weights."""

    def local_files(self) -> list[Path]:
        """The files that `weights` hashes."""
        return []

    def digest(self, pins: Pins) -> str:
        """A short name for the weights, by which a report tells models apart."""
        return weights_digest(self.weights(pins).key)

    @abstractmethod
    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        """Resolve the asked options to those that will really be used. The result goes into the cache key."""

    @abstractmethod
    def start(self, job: Job) -> Session:
        """Load the weights."""

    def can_sample(self, options: ResolvedOptions) -> bool:
        """Whether its session can write replies."""
        return False

    def fetch(self) -> None:  # noqa: B027 (some kinds have nothing to fetch)
        """Download the model's files, so that it loads offline."""


def hash_weights(paths: Sequence[Path], pins: Pins) -> dict[str, str]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        hashes = pool.map(lambda path: pins.digest(path, WEIGHTS_HASH), paths)
        return dict(zip(map(str, paths), hashes, strict=True))


def weights_digest(key: dict[str, Any]) -> str:
    """A hub model's commit, or a digest of all else that a key holds."""
    if key.keys() == {"id", "commit"}:
        return key["commit"][:12]
    return digest_of(key.get("files", key))[:12]


def load_once(model: Model, job: Job, load: Callable[[], Weights]) -> Weights:
    """Call `load`, unless the same model is still loaded."""
    changed_at = [path.stat().st_ctime_ns for path in model.local_files()]  # a folder may be saved anew meanwhile
    return load_unless_kept((model, changed_at, job.options, job.device, job.max_memory), load)
