"""The one interface through which stages use a model, whether it is on the hub, in a folder or in memory."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from stages.external import External, Pins
from stages.files import digest_of
from stages.messages import UserError
from stages.models import folder
from stages.scoring.checkpoint import Checkpoint
from stages.scoring.context import context_of


class ModelSource(ABC):
    name: str  # what transformers loads it by; empty for a model in memory that came from nowhere
    label: str  # a short name for a figure's definition
    context: int | None
    commit: str | None = None

    @abstractmethod
    def weights(self) -> External:
        """This source as a stage's input, keyed by the content of its weights."""

    @abstractmethod
    def digest(self) -> str:
        """A short name for the weights, by which a report tells models apart."""

    def open(self, dtype: str, trust_remote_code: bool, device: str | None) -> Any:
        """What the scorer takes: a checkpoint that it will load, or a loaded module."""
        return Checkpoint(self.name, self.commit, trust_remote_code, dtype, device)


class HubModel(ModelSource):
    def __init__(self, name: str, commit: str, context: int | None) -> None:
        self.name = self.label = name
        self.commit, self.context = commit, context

    def weights(self) -> External:
        return External(self, {"id": self.name, "commit": self.commit})

    def tokenizer_files(self) -> External:
        return self.weights()

    def digest(self) -> str:
        return weights_digest(self.weights().key)


class FolderModel(ModelSource):
    def __init__(self, path: Path, context: int | None, pins: Pins) -> None:
        self.name, self.label, self.context = str(path), path.name, context
        self._path, self._pins = path, pins
        self._weights: External | None = None

    def weights(self) -> External:
        if self._weights is None:
            self._weights = self._keyed_by(folder.weights_files(self._path))
        return self._weights

    def tokenizer_files(self) -> External:
        self._pins.watch([self._path / folder.TEMPLATES])
        return self._keyed_by(folder.tokenizer_files(self._path))

    def digest(self) -> str:
        return weights_digest(self.weights().key)

    def _keyed_by(self, names: list[str]) -> External:
        digests = {name: self._pins.digest(self._path / name) for name in names}
        return External(self, {"files": digests}, {str(self._path / name): digests[name] for name in names})


class MemoryModel(ModelSource):
    """A caller's module. It can change between any two calls, so its scores are never cached."""

    def __init__(self, module: Any) -> None:
        if not hasattr(module, "state_dict"):
            raise UserError(f"A model is a hub id, a folder or a torch module, not a {type(module).__name__}.")
        self.module = module
        self.name = getattr(module, "name_or_path", None) or ""
        self.label = self.name if self.name else type(module).__name__
        self.context = context_of(getattr(module, "config", None)).tokens

    def weights(self) -> External:
        return External(self, None)

    def digest(self) -> str:
        from stages.scoring.fingerprint import checksum

        return checksum(self.module)[:12]

    def open(self, dtype: str, trust_remote_code: bool, device: str | None) -> Any:
        return self.module


class MemoryReference(MemoryModel):
    """A reference serves many candidates, so hashing its weights pays. One with hooks cannot be hashed."""

    def __init__(self, module: Any, seqlen: int) -> None:
        super().__init__(module)
        self._seqlen = seqlen

    @cached_property
    def _fingerprint(self) -> str | None:
        from stages.scoring.fingerprint import fingerprint

        return fingerprint(self.module, self._seqlen)

    def weights(self) -> External:
        if self._fingerprint is None:
            return External(self, None)
        return External(self, {"in_memory": self._fingerprint})


def weights_digest(key: dict[str, Any]) -> str:
    """A hub model's commit, or a digest of a folder's files."""
    if "commit" in key:
        return key["commit"][:12]
    return digest_of(key["files"])[:12]
