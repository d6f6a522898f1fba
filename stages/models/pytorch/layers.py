"""Runs a model that is larger than memory one layer at a time, with only its own forward pass.

Each batch's forward pass runs in a greenlet, which pauses when it reaches a layer. The layer is then read, every batch
is resumed until it reaches the next layer, and the layer is dropped. The next layer is read meanwhile.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from stages.messages import UserError, in_units, say
from stages.models.context import text_setting
from stages.models.pytorch.deferred import Deferred, read
from stages.models.pytorch.forward import keeping_rope, restore_at_exit
from stages.models.pytorch.session import TorchSession
from stages.models.pytorch.size import ZeroCounts, count_zeros, sparsity
from stages.scoring import batches
from stages.scoring.devices import upload
from stages.scoring.session import Job

# A kill loses one pass over the layers. Beyond these tokens, reading the weights takes little of a pass's time.
MAX_CPU_PASS, MAX_GPU_PASS = 2**14, 2**20
_STATES_HELD = 4  # by a paused forward pass for each token: its embedding, its hidden state, and room for more

Slot = tuple[dict[str, Any], str]  # a module's parameters or buffers, and a name in them


class _Pass(greenlet):
    """One batch's forward pass."""

    layer: int | None = None  # the one that it waits for
    output: Tensor


class Layers:
    """The layers of a model whose weights are deferred. Only the layer that is running has its weights in memory."""

    def __init__(self, model: nn.Module, device: str, max_memory: int) -> None:
        _move(model, device)
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and _slots(module)]
        if not lists:
            raise UserError(f"{type(model).__name__} has no list of layers to run one at a time. Raise max_memory.")
        stack = max(lists, key=_size)
        self.stack = list(stack)
        largest = max(map(_size, self.stack))
        if largest > max_memory:
            raise UserError(
                f"One layer of the model takes {in_units(largest)}, and it may take only {in_units(max_memory)}. "
                "Raise max_memory, or set dtype=bfloat16."
            )
        self.max_memory, self._reads_ahead = max_memory, 2 * largest < max_memory
        self.spare_bytes = max_memory - largest * (1 + self._reads_ahead)
        self.zero_counts: ZeroCounts = {}
        self._current: int | None = None
        self._undo, self._thread = ExitStack(), ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Tensor]]] = {}
        self._unpack = _take_over_unpacking(model, outside=set(model.modules()) - set(stack.modules()))
        for layer in set(self.stack):
            layer.register_forward_pre_hook(self._on_entering, prepend=True)

    def run_together(self, calls: Sequence[Callable[[], Tensor]]) -> Iterator[Tensor]:
        """The output of each call of the model, in order. Each layer is read once for all of them."""
        passes = [_Pass(call) for call in calls]
        try:
            for one in passes:
                _resume(one)
            while passes:
                index = min((one.layer for one in passes if one.layer is not None), default=None)
                for one in list(passes):
                    if index is not None and one.layer == index:
                        self.load(index)
                        _resume(one)
                    while passes and passes[0].dead:
                        yield passes.pop(0).__dict__.pop("output")
        finally:
            for one in passes:
                one.throw()
            self.drop()

    def load(self, index: int) -> None:
        layer = self.stack[index]
        if index != self._current:
            reading = self._ahead.pop(index, None)
            following = index - 1 if index + 1 == self._current else index + 1  # a backward pass goes down
            self.drop()
            values = reading.result() if reading else _read(_slots(layer))
            for module in layer.modules():
                restore_at_exit(self._undo, vars(module), module._parameters, module._buffers)
            for (tensors, name), value in zip(_slots(layer), values, strict=True):
                tensors[name] = nn.Parameter(value, False) if isinstance(tensors[name], nn.Parameter) else value
            self._current = index
            if self._reads_ahead and 0 <= following < len(self.stack):
                self._ahead[following] = self._thread.submit(_read, _slots(self.stack[following]))
            for module in layer.modules():
                self._unpack(module)
                if module not in self.zero_counts:
                    self.zero_counts[module] = count_zeros(module)
        for module in layer.modules():
            if "recurrent_states" in vars(module):  # RecurrentGemma would pass one batch's state on to the next
                module.recurrent_states = None  # type: ignore[assignment]

    def load_around(self, module: nn.Module) -> None:
        """Read the layer that holds this module, if any does, and no other."""
        self._reads_ahead = False
        for index in (index for index, layer in enumerate(self.stack) if module in set(layer.modules())):
            self.load(index)

    def drop(self) -> None:
        """Put the deferred weights back."""
        while self._ahead:
            self._ahead.popitem()[1].exception()  # waits, so that three layers are never in memory
        self._undo.close()
        self._current = None

    def _on_entering(self, layer: nn.Module, _: Any) -> None:
        current, index = getcurrent(), self.stack.index(layer)
        if isinstance(current, _Pass) and current.parent is not None:
            current.layer = index
            current.parent.switch()
        else:
            self.load(index)


def _resume(one: _Pass) -> None:
    one.layer = None
    one.output = one.switch()


def _slots(layer: nn.Module) -> list[Slot]:
    groups = [tensors for module in layer.modules() for tensors in (module._parameters, module._buffers)]
    return [(tensors, name) for tensors in groups for name, value in tensors.items() if isinstance(value, Deferred)]


def _read(slots: list[Slot]) -> list[Tensor]:
    return [read(tensors[name]) for tensors, name in slots]


def _size(layer: nn.Module) -> int:
    """The bytes of its weights once they are read, with room to unpack those that are quantized."""
    packed = (module for module in layer.modules() if hasattr(module, "quantization_scheme"))
    unpacked = sum(4 * getattr(one, "in_features", 0) * getattr(one, "out_features", 0) for one in packed)
    return unpacked + sum(tensors[name].nbytes for tensors, name in _slots(layer))


def _move(model: nn.Module, device: str) -> None:
    """`model.to(device)`, which would untie deferred weights."""
    moved: dict[Tensor, Tensor] = {}
    for tensors in (group for module in model.modules() for group in (module._parameters, module._buffers)):
        for name, value in tensors.items():
            if value is not None:
                there = value.detach().to(device)
                there = nn.Parameter(there, False) if isinstance(value, nn.Parameter) else there
                tensors[name] = moved.setdefault(value, there)  # type: ignore[assignment]


def _take_over_unpacking(model: nn.Module, outside: set[nn.Module]) -> Callable[[nn.Module], None]:
    """compressed-tensors unpacks a whole model on its first forward pass. Returns what unpacks one module instead."""
    if (hook := vars(model).pop("ct_decompress_hook", None)) is None:
        return lambda module: None
    from compressed_tensors.compressors.base import decompress_module

    hook.remove()
    for module in (module for module in outside if hasattr(module, "quantization_scheme")):
        for tensors, name in _slots(module):
            tensors[name] = nn.Parameter(read(tensors[name]), False)
        decompress_module(module)
    return decompress_module


class LayeredSession(TorchSession):
    shares_prefixes = takes_steps = holds_reference_head = False

    def __init__(self, model: nn.Module, job: Job, size_bytes: int | None, layers: Layers) -> None:
        self.layers = layers
        if job.sampling:
            raise UserError(
                "The model is too large to hold at once, and sampling would read all of its weights for each token. "
                "Raise max_memory, or set dtype=bfloat16 or device=auto."
            )
        if job.title:
            say("The model is too large to hold at once, so it runs layer by layer.")
        try:
            super().__init__(model, job, size_bytes)
        finally:
            layers.drop()
        self._pass_tokens = self.pass_tokens()
        self.batch_tokens = min(self.batch_tokens, self._pass_tokens)

    def pass_tokens(self, kept_states: int = 0) -> int:
        model = self.network.model
        values = (_STATES_HELD + kept_states) * (text_setting(model.config, "hidden_size") or 4096)
        values += int(batches.input_lengths(self.job.plan).max())  # a paused batch may also hold its attention mask
        fitting = self.layers.spare_bytes // (values * next(model.parameters()).itemsize)
        return max(1, min(fitting, MAX_CPU_PASS if self.facts.device == "cpu" else MAX_GPU_PASS))

    @property
    def part_tokens(self) -> int:  # type: ignore[override]
        return self._pass_tokens

    def _reserve_on(self, gpu: torch.device) -> int:
        self.layers.drop()  # the trial's last layer would be counted twice
        return self.layers.max_memory

    def _sparsity(self) -> float | None:
        return sparsity(self.network.model, self.network.output_layer, self.layers.zero_counts)

    def _back_off(self, all_batches: Sequence[batches.Batch]) -> None:
        if self._pass_tokens < 2 * max(self.batch_tokens, all_batches[0].inputs.shape[1]):
            super()._back_off(all_batches)
        self._pass_tokens = max(1, self._pass_tokens // 2)

    def _forward(self, all_batches: Sequence[batches.Batch]) -> Iterator[Tensor]:
        sizes = np.array([batch.inputs.size for batch in all_batches])
        ropes = self.rope_groups(np.array([batch.inputs.shape[1] for batch in all_batches]))
        for span in batches.unpadded_spans(sizes, self._pass_tokens):
            for _, group in groupby(range(span.start, span.stop), ropes.__getitem__):
                inputs = [upload(torch.from_numpy(all_batches[index].inputs), self.devices[0]) for index in group]
                yield from self.run_together([partial(self.network.states, ids) for ids in inputs])

    def run_together(self, calls: Sequence[Callable[[], Tensor]]) -> Iterator[Tensor]:
        """A short trial input runs before and after the calls.

        If its two outputs differ, the model keeps state between batches and is refused.
        """
        sentinel = partial(self.network.states, self._probe[None, :2])
        with (
            keeping_rope(self.network.model),
            closing(self.layers.run_together([sentinel, *calls, sentinel])) as outputs,
        ):
            first = next(outputs).detach().float().nan_to_num(0, 0, 0)
            yield from (next(outputs) for _ in calls)
            last = next(outputs).detach().float().nan_to_num(0, 0, 0)
        if (first - last).norm() > (1e-2 if "16" in str(self.facts.dtype) else 1e-4) * first.norm():
            raise UserError(
                "The model's layers share state between batches, so it cannot run layer by layer. Raise max_memory, "
                "or set device=auto."
            )
