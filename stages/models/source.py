"""The one interface through which stages use a model, and its kinds for a checkpoint on the hub or in a folder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.external import External, Pins
from stages.files import digest_of
from stages.models import folder, hub
from stages.scoring.adapter import Adapted, check_peft_is_installed
from stages.scoring.checkpoint import Checkpoint
from stages.scoring.engine import Engine

WEIGHTS_HASH = "blake3"
_FILES_AT_ONCE = 4  # each is read by one thread, and hashed by all


@dataclass(frozen=True)
class Loading:
    """How a model is to be loaded."""

    dtype: str
    trust_remote_code: bool
    device: str | None
    engine: str | None = None  # for a GGUF file


class ModelSource(ABC):
    name: str  # what it is loaded by; empty for a model in memory that came from nowhere
    label: str  # a short name for a figure's definition
    commit: str | None = None

    @property
    @abstractmethod
    def context(self) -> int | None:
        """The tokens that its config says it takes."""

    @abstractmethod
    def weights(self) -> External:
        """This source as a stage's input, keyed by the content of its weights."""

    def local_files(self) -> list[Path]:
        """The files that `weights` hashes."""
        return []

    def digest(self) -> str:
        """A short name for the weights, by which a report tells models apart."""
        return weights_digest(self.weights().key)

    def engine_name(self, chosen: str | None) -> str | None:
        """The engine that will run it, where there is a choice."""
        return None

    @abstractmethod
    def open(self, loading: Loading) -> Engine: ...

    @abstractmethod
    def stored_bytes(self) -> int | None:
        """The size of its weights as they are stored. This is asked once the model has been loaded."""

    def parameters(self) -> int | None:
        """Their count, if it is known without loading the model."""
        return None

    def fetch(self) -> None:  # noqa: B027 (most have nothing to fetch)
        """Put its files where loading finds them with no network."""


class SavedModel(ModelSource):
    """A model that transformers loads by its name."""

    def __init__(self, name: str, label: str, commit: str | None, context: int | None) -> None:
        self.name, self.label, self.commit, self._context = name, label, commit, context

    @property
    def context(self) -> int | None:
        return self._context

    @abstractmethod
    def tokenizer_files(self) -> External:
        """The source that holds its tokenizer, keyed by that tokenizer's files."""

    def open(self, loading: Loading) -> Checkpoint:
        content = self.weights().key
        return Checkpoint(self.name, self.commit, loading.trust_remote_code, loading.dtype, loading.device, content)


class HubModel(SavedModel):
    def __init__(self, name: str, commit: str, context: int | None) -> None:
        super().__init__(name, name, commit, context)

    def weights(self) -> External:
        return External(self, {"id": self.name, "commit": self.commit})

    def tokenizer_files(self) -> External:
        return self.weights()

    def stored_bytes(self) -> int | None:
        snapshot = hub.cached_folder(self.name, str(self.commit))
        return folder.weights_bytes(snapshot) if snapshot else None

    def fetch(self) -> None:
        hub.fetch_checkpoint(self.name, str(self.commit))


class FolderModel(SavedModel):
    def __init__(self, path: Path, context: int | None, pins: Pins) -> None:
        super().__init__(str(path), path.name, None, context)
        self._path, self._pins = path, pins
        self._weights: External | None = None

    def weights(self) -> External:
        if self._weights is None:
            names = folder.weights_files(self._path)
            hashes = hash_weights([self._path / name for name in names], self._pins)
            key = {"files": dict(zip(names, hashes.values(), strict=True))}
            self._weights = External(self, key, hashes, WEIGHTS_HASH)
        return self._weights

    def local_files(self) -> list[Path]:
        return [self._path / name for name in folder.weights_files(self._path)]

    def tokenizer_files(self) -> External:
        self._pins.watch([self._path / folder.TEMPLATES])
        digests = {name: self._pins.digest(self._path / name) for name in folder.tokenizer_files(self._path)}
        return External(self, {"files": digests}, {str(self._path / name): digests[name] for name in digests})

    def open(self, loading: Loading) -> Checkpoint:
        if (self._path / folder.ADAPTER_CONFIG).exists():  # without peft, transformers would pass over the adapter
            check_peft_is_installed(self.name)
        return super().open(loading)

    def stored_bytes(self) -> int | None:
        return folder.weights_bytes(self._path)


class AdapterModel(SavedModel):
    """An adapter's folder or hub id. Its figure depends on its base too, so both are in its key."""

    def __init__(self, own: SavedModel, base: SavedModel, virtual_tokens: int, has_tokenizer: bool) -> None:
        super().__init__(own.name, own.label, own.commit, base.context and base.context - virtual_tokens)
        self._own, self._base, self._virtual_tokens, self._has_tokenizer = own, base, virtual_tokens, has_tokenizer

    def weights(self) -> External:
        own, base = self._own.weights(), self._base.weights()
        return External(self, {"adapter": own.key, "base": base.key}, own.files | base.files, WEIGHTS_HASH)

    def local_files(self) -> list[Path]:
        return self._own.local_files() + self._base.local_files()

    def tokenizer_files(self) -> External:
        return (self._own if self._has_tokenizer else self._base).tokenizer_files()

    def open(self, loading: Loading) -> Checkpoint:
        return Adapted(
            self.name,
            self.commit,
            device=loading.device,
            content=self.weights().key,
            base=self._base.open(loading),
            virtual_tokens=self._virtual_tokens,
        )

    def stored_bytes(self) -> int | None:
        own, base = self._own.stored_bytes(), self._base.stored_bytes()
        return own + base if own and base else None

    def fetch(self) -> None:
        self._own.fetch()
        self._base.fetch()


def hash_weights(paths: Sequence[Path], pins: Pins) -> dict[str, str]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        hashes = pool.map(lambda path: pins.digest(path, WEIGHTS_HASH), paths)
        return dict(zip(map(str, paths), hashes, strict=True))


def weights_digest(key: dict[str, Any]) -> str:
    """A hub model's commit, or a digest of all else that a key holds."""
    if key.keys() == {"id", "commit"}:
        return key["commit"][:12]
    return digest_of(key.get("files", key))[:12]
