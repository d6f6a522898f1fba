"""A model in the caller's memory: a torch module, or a function from ids to logits."""

from functools import cached_property
from typing import Any

from stages.external import External
from stages.models.source import Loading, ModelSource
from stages.scoring.engine import Engine


class MemoryModel(ModelSource):
    """It can change between any two calls, so its scores are never cached."""

    def __init__(self, model: Any) -> None:
        from stages.scoring.in_memory import Function, InMemory

        self._engine = InMemory(model)
        self._module = self._engine.module
        self.is_function = isinstance(self._module, Function)
        self.name = getattr(self._module, "name_or_path", None) or ""
        self.label = self.name or type(self._module).__name__
        if self.is_function:
            self.label = getattr(model, "__name__", type(model).__name__).strip("<>")

    @property
    def context(self) -> int | None:
        return self._engine.context().tokens

    def weights(self) -> External:
        return External(self, None)

    def digest(self) -> str:
        from stages.scoring.fingerprint import checksum, function_checksum

        return (function_checksum if self.is_function else checksum)(self._module)[:12]

    def open(self, loading: Loading) -> Engine:
        return self._engine

    def stored_bytes(self) -> int | None:
        from stages.scoring.size import weight_bytes

        return weight_bytes(self._module)


class MemoryReference(MemoryModel):
    """A reference serves many candidates, so hashing its weights pays. A function or a hook cannot be hashed."""

    def __init__(self, model: Any, seqlen: int) -> None:
        super().__init__(model)
        self._seqlen = seqlen

    @cached_property
    def _fingerprint(self) -> str | None:
        from stages.scoring.fingerprint import fingerprint

        return None if self.is_function else fingerprint(self._module, self._seqlen)

    def weights(self) -> External:
        if self._fingerprint is None:
            return External(self, None)
        return External(self, {"in_memory": self._fingerprint})
