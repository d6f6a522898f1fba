"""The one interface through which a request and its stages use a model of any kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.external import External, Pins
from stages.files import digest_of
from stages.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session
from stages.worker import Process

WEIGHTS_HASH = "blake3"
_FILES_AT_ONCE = 4  # each is read by one thread, and hashed by all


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
    @abstractmethod
    def context(self) -> int | None:
        """The tokens that its config says it takes."""

    def token_config(self) -> dict[str, Any]:
        """Its config's `model_type`, `vocab_size`, `bos_token_id` and `eos_token_id`, where it has a config."""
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
        """The options that it will really run with. They go into the cache key, and come back in the job."""

    @abstractmethod
    def start(self, job: Job) -> Session:
        """Load the weights."""

    def fetch(self) -> None:  # noqa: B027 (some kinds have nothing to fetch)
        """Put its files where loading finds them with no network."""


def hash_weights(paths: Sequence[Path], pins: Pins) -> dict[str, str]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        hashes = pool.map(lambda path: pins.digest(path, WEIGHTS_HASH), paths)
        return dict(zip(map(str, paths), hashes, strict=True))


def weights_digest(key: dict[str, Any]) -> str:
    """A hub model's commit, or a digest of all else that a key holds."""
    if key.keys() == {"id", "commit"}:
        return key["commit"][:12]
    return digest_of(key.get("files", key))[:12]
