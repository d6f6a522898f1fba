"""A model in the caller's memory: a torch module, or any function from ids to logits."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stages.messages import UserError
from stages.models import hub
from stages.models.context import Context, context_of, token_config
from stages.models.folder import float_width, stored_tensors
from stages.models.loading import Loaded
from stages.models.model import Hardware, Model, ModuleWeights, as_ids
from stages.models.pytorch.fingerprint import checksum, fingerprint, function_checksum
from stages.models.pytorch.forward import dtype_of, logits_in, running_dtype, virtual_tokens
from stages.models.pytorch.hub_kernels import kernels_in
from stages.models.pytorch.session import TorchSession
from stages.models.pytorch.size import weight_bytes
from stages.scoring.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session
from stages.util.external import External, Pins


class MemoryModel(Model):
    """A module or function in the caller's memory. Its scores are never cached, since it can change between calls.

    A reference serves many candidates, so hashing its weights pays. It is given the `seqlen` to be fingerprinted at.
    """

    in_memory = True

    def __init__(self, model: Any, fingerprint_seqlen: int | None = None) -> None:
        if not callable(model):
            raise UserError(
                "A model is a hub id, a path, a torch module or a function from ids to logits, "
                f"not a {type(model).__name__}."
            )
        if type(model).__module__.startswith("transformers.pipelines"):
            raise UserError("A pipeline takes text, not ids. Pass its `model` and its `tokenizer`.")
        self.is_function = not isinstance(model, nn.Module)
        self.has_readable_weights = not self.is_function
        self.module: nn.Module = _Function(model) if self.is_function else _unwrapped(model)
        self._config, self._fingerprint_seqlen = getattr(self.module, "config", None), fingerprint_seqlen
        self.name = os.fspath(getattr(self.module, "name_or_path", None) or "")

    @property
    def label(self) -> str:
        if isinstance(self.module, _Function):
            function = self.module.function
            return getattr(function, "__name__", type(function).__name__).strip("<>")
        return (Path(self.name).name if os.path.isabs(self.name) else self.name) or type(self.module).__name__

    @property
    def origin(self) -> str | None:
        return self.name or None

    @property
    def context(self) -> int | None:
        return self._limits.tokens

    @property
    def dtype(self) -> str | None:
        """The dtype of the module's weights, or None for a function."""
        return dtype_of(self.module)

    def token_config(self) -> dict[str, Any]:
        return token_config(self._config)

    def weights(self, pins: Pins) -> External:
        return External(self, self._fingerprint and {"in_memory": self._fingerprint})

    def digest(self, pins: Pins) -> str:
        if isinstance(self.module, _Function):
            return function_checksum(self.module, self.module.function)[:12]
        return checksum(self.module)[:12]

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        kernels = "+".join(kernels_in(self.module)) or None
        return ResolvedOptions(dtype=running_dtype(self.module), logits=asked.logits, engine_build=kernels)

    def start(self, job: Job) -> Session:
        self._limits.check(job.seqlen)
        if isinstance(self.module, _Function):
            self.module.most_windows = job.batch_size
        return TorchSession(self.module, job, weight_bytes(self.module, self._stored_float_width()))

    def can_sample(self, options: ResolvedOptions) -> bool:
        return hasattr(self.module, "prepare_inputs_for_generation")

    def stop_ids(self, pins: Pins) -> list[int]:
        return as_ids(getattr(getattr(self.module, "generation_config", None), "eos_token_id", None))

    def read_weights(self, job: Job) -> ModuleWeights:
        return ModuleWeights(Loaded(self.module, []), {}, self._stored_float_width())

    @property
    def _limits(self) -> Context:
        return context_of(self._config).less(virtual_tokens(self.module))

    @cached_property
    def _fingerprint(self) -> str | None:
        if self.is_function or self._fingerprint_seqlen is None:
            return None
        return fingerprint(self.module, self._fingerprint_seqlen)

    def _stored_float_width(self) -> int | None:
        """The bytes of a weight in the checkpoint that the module came from, if that checkpoint is on this machine."""
        if not self.name:
            return None
        revision = getattr(self._config, "_commit_hash", None) or "main"
        origin = Path(self.name) if os.path.isdir(self.name) else hub.cached_folder(self.name, revision)
        return float_width(stored_tensors(origin)) if origin else None


class _Function(nn.Module):
    """A function from int64 NumPy ids to logits, as a module with no weights."""

    def __init__(self, function: Callable[[np.ndarray], Any]) -> None:
        super().__init__()
        self.function = function
        self.most_windows: int | None = None  # in one call; an exported model may take no more than one

    def forward(self, ids: Tensor) -> Any:
        pieces = [self._call(some) for some in ids.split(self.most_windows or len(ids))]
        return pieces[0] if len(pieces) == 1 or pieces[0] is None else torch.cat(pieces)

    def _call(self, ids: Tensor) -> Any:
        """Call the function and copy the logits, since a runtime may reuse their memory."""
        logits = logits_in(self.function(ids.numpy().copy()))
        if isinstance(logits, Tensor):
            return logits.clone()
        array = np.array(logits)
        return torch.from_numpy(array) if array.dtype.kind == "f" else None


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model without wrappers such as DataParallel and torch.compile, which hide its config."""
    if type(model) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
        inner = model.module
    elif type(model).__module__.startswith("torch._dynamo."):
        inner = model._orig_mod
    else:
        return model
    is_changed = model._forward_hooks or model._forward_pre_hooks
    return model if is_changed or not isinstance(inner, nn.Module) else _unwrapped(inner)
