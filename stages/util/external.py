"""What a stage reads from outside the cache, such as a corpus or a model, and how it is pinned to its content."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class External:
    """A stage is given `value`, and its cache key holds `key`."""

    value: Any
    key: Any  # JSON that identifies the content, with no name or path; None if the content cannot be hashed
    files: dict[str, str] = field(default_factory=dict)  # the hash of each local file that the stage will read
    algorithm: str = "sha256"  # of those hashes
    awaited: str | None = None  # the path, if a stage of the user's has yet to make it. `value` then stands in for it


class HubAnswer(NamedTuple):
    content: dict[str, Any]
    time: float  # when the hub gave it


class Pins(Protocol):
    """Resolves names to content, and records what it looked at so that a later change is noticed."""

    will_score: bool  # if so, the hub is always asked for the commits of the model and the reference

    def watch(self, paths: Iterable[str | Path]) -> None:
        """Record that the request depends on these files or folders, which need not exist."""

    def digest(self, path: str | Path, algorithm: str = "sha256") -> str:
        """The file's hash, which is cached while the file is unchanged."""

    def once(self, name: Hashable, work: Callable[[], Answer]) -> Answer:
        """The result of `work`, which runs once in a request for each `name`."""

    def forbid_memo(self) -> None:
        """Record that the request depends on something that cannot be watched."""

    def has_gpu(self) -> bool:
        """Whether torch finds a GPU on this machine."""

    def model_commit(self, repository: str, revision: str, is_scored: bool) -> str:
        """The commit of a model's branch or tag. A request that scores the model always asks the hub."""

    def ask_hub(
        self, name: str, ask: Callable[[], dict[str, Any]], offline: Callable[[], HubAnswer | None] | None = None
    ) -> dict[str, Any]:
        """The result of `ask`, cached under `name`. If it fails, the latest earlier answer, `offline`'s included."""
