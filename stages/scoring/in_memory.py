"""Engines for a model in the caller's memory: a torch module, or any function from ids to logits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stages.messages import UserError
from stages.scoring.context import Context
from stages.scoring.devices import devices_of
from stages.scoring.engine import Engine, Job, Session
from stages.scoring.forward import logits_in, virtual_tokens
from stages.scoring.session import TorchSession


class InMemory(Engine):
    stays_here = True

    def __init__(self, model: Any) -> None:
        if not callable(model):
            raise UserError(
                "A model is a hub id, a path, a torch module or a function from ids to logits, "
                f"not a {type(model).__name__}."
            )
        if type(model).__module__.startswith("transformers.pipelines"):
            raise UserError("A pipeline takes text, not ids. Pass its `model` and its `tokenizer`.")
        self.module: nn.Module = _unwrapped(model) if isinstance(model, nn.Module) else Function(model)

    @property
    def on_gpu(self) -> bool:
        return any(device.type != "cpu" for device in devices_of(self.module))

    def config(self) -> Any:
        return getattr(self.module, "config", None)

    def context(self) -> Context:
        return super().context().less(virtual_tokens(self.module))

    def start(self, job: Job) -> Session:
        if isinstance(self.module, Function):
            self.module.most_windows = job.batch_size
        return TorchSession(self.module, job)


class Function(nn.Module):
    """A function from int64 NumPy ids to logits, as a module with no weights."""

    def __init__(self, function: Callable[[np.ndarray], Any]) -> None:
        super().__init__()
        self.function = function
        self.most_windows: int | None = None  # in one call; an exported model may take no more than one

    def forward(self, ids: Tensor) -> Any:
        pieces = [self._call(some) for some in ids.split(self.most_windows or len(ids))]
        return pieces[0] if len(pieces) == 1 or pieces[0] is None else torch.cat(pieces)

    def _call(self, ids: Tensor) -> Any:
        """The logits are copied, since a runtime may write its next ones into the same memory."""
        logits = logits_in(self.function(ids.numpy().copy()))
        if isinstance(logits, Tensor):
            return logits.to("cpu", copy=True)
        array = np.array(logits)
        return torch.from_numpy(array) if array.dtype.kind == "f" else None


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers that only spread or compile the work, which hide the model's config."""
    if type(model) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
        inner = model.module
    elif type(model).__module__.startswith("torch._dynamo."):
        inner = model._orig_mod
    else:
        return model
    is_changed = model._forward_hooks or model._forward_pre_hooks
    return model if is_changed or not isinstance(inner, nn.Module) else _unwrapped(inner)
