"""The one interface through which a request and its stages use a model of any kind."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stages.messages import UserError
from stages.scoring.last_model import Weights, load_unless_kept
from stages.scoring.reference_file import ReferenceFile
from stages.scoring.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session
from stages.tokens.choice import TokenizerChoice
from stages.util.external import External, Pins
from stages.util.files import digest_of
from stages.util.gguf_file import Gguf
from stages.util.worker import Process

if TYPE_CHECKING:
    from stages.models.folder import StoredTensor
    from stages.models.loading import Loaded

Vocabulary = dict[int, str]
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


@dataclass(frozen=True)
class ModuleWeights:
    """A torch module whose weights are to be read, and how they are stored."""

    loaded: "Loaded"
    files: dict[str, "StoredTensor"]
    float_width: int | None = None  # the bytes of a stored weight, for a module that has no files


class OwnChat(NamedTuple):
    template: str | None
    eos: int | None
    stop_ids: list[int]


class Model(ABC):
    """A model before its weights are loaded. Unless it is in memory, it can be pickled and loaded elsewhere.

    Code outside this package asks a model what it needs to know, and never tests the model's class.
    """

    name: str  # what it is loaded by; empty for a model in memory that came from nowhere
    commit: str | None = None
    exported: ReferenceFile | None = None  # if it is a reference's file, which cannot run
    in_memory = False
    is_awaited = False  # it only stands in for a model that does not exist yet
    is_function = False  # it has no config, so its context is its tokenizer's
    is_server = False  # its scores cannot be cached, but its results are kept
    has_readable_weights = False  # `original_module` and `read_weights` work
    has_tokenizer_files = False  # else any tokenizer of its own is rebuilt, and its reference's is preferred
    states_vocabulary = False  # `compared_vocabularies` works

    @property
    def label(self) -> str:
        """A short name for a result's definition."""
        return self.name if self.commit else Path(self.name).name

    def source(self, home: Path) -> str | None:
        """What tells the model from another that was typed alike. Outside the home, only a path's end is named."""
        if self.in_memory or self.commit:
            return None
        if (path := Path(self.name)).is_relative_to(home):
            return path.relative_to(home).as_posix()
        return f"{'/'.join(path.parts[-2:])}#{digest_of(self.name)[:8]}"

    @property
    def origin(self) -> str | None:
        """The folder or hub id of the checkpoint that a model in memory or on a server was loaded from."""
        return None

    @property
    def dtype(self) -> str | None:
        """The dtype of a torch module in memory, which is never converted."""
        return None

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

    def tokenizer(self, choice: TokenizerChoice, trust_remote_code: bool, pins: Pins) -> External:
        """The source of the model's own tokenizer, as a stage's input."""
        raise UserError(f"{self.name} gives no tokenizer. Set `tokenizer` to the hub id or folder of its model.")

    def compared_vocabularies(self, in_use: Vocabulary) -> tuple[Vocabulary, Vocabulary]:
        """The model's own tokens and those in use, spelt alike. The first may be a sample."""
        raise NotImplementedError

    def llama_cpp_bos(self, specials: Callable[[], dict[str, Any]]) -> str | None:
        """The `bos` that starts windows as llama.cpp does, if the tokenizer with these `specials` would not."""
        return None

    def unread_keys(self, options: ResolvedOptions) -> dict[str, str]:
        """The keys that have no effect when the model runs with these options, each with the reason."""
        return {
            "engine": "it is for GGUF files",
            "kv_cache": "it is for a GGUF file under engine=llama_cpp or llama_server, and never for the reference",
            "ubatch": "it is for a GGUF file under engine=llama_cpp, and never for the reference",
            **dict.fromkeys(("gpu_layers", "cpu_moe"), "it is for a GGUF file that llama.cpp runs on a GPU"),
            "max_memory": "only a checkpoint that transformers loads can run layer by layer",
        }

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

    def stop_ids(self, pins: Pins) -> list[int]:
        """The ids that end a reply, where the key of `weights` or the loaded model lacks them."""
        return []

    def own_chat(self) -> OwnChat | None:
        """What a file states for chat, if it is scored with another's tokenizer and these go unused."""
        return None

    def file_facts(self, pins: Pins) -> dict[str, Any] | None:
        """Of a model that is published as a file: its `bytes`, each part's `sha256`, and its weights by `types`."""
        return None

    def on_disk(self) -> Gguf | Path | None:
        """The GGUF file or the checkpoint's folder that holds all the weights. They are downloaded if necessary."""
        return None

    def original_module(self, job: Job) -> Any:
        """The model as a torch module, to read its weights from."""
        weights = self.read_weights(job)
        assert isinstance(weights, ModuleWeights)
        return weights.loaded.module

    def read_weights(self, job: Job) -> Gguf | ModuleWeights:
        """The weights in the form in which they are stored. As few as possible are loaded."""
        raise NotImplementedError

    def fetch(self) -> None:  # noqa: B027 (some kinds have nothing to fetch)
        """Download the model's files, so that it loads offline."""


def as_ids(stated: Any) -> list[int]:
    """A config gives no id, one, or a list."""
    return [one for one in (stated if isinstance(stated, list | tuple) else [stated]) if isinstance(one, int)]


def without(reasons: dict[str, str], *keys: str) -> dict[str, str]:
    return {key: reason for key, reason in reasons.items() if key not in keys}


def in_its_own_types(engine: str) -> dict[str, str]:
    """The keys that an engine outside torch does not read."""
    return {
        "dtype": f"{engine} runs a model in the model's own types",
        "batch_size": f"{engine} runs one window at a time",
    }


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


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
