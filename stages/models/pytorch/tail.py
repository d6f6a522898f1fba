"""After a model's last attention no position sees another, so the rest need only run where a token is scored.

That is three quarters of one layer: little for a deep model, an eighth of the work for one of six layers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stages.models.pytorch.network import Network


class _AttentionCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        self.count += func is functional.scaled_dot_product_attention
        return func(*args, **kwargs or {})


def find_tail(network: Network, ids: Tensor) -> list[nn.Module]:
    """The outermost layers that run after the last attention, if leaving positions out of them changes no others.

    The model must be plain and in float32: a hook expects every position, and rounding would hide a fault in the trial.
    """
    batch = torch.stack([ids, ids.flip(0)])
    counter = _AttentionCounter()
    entries: dict[nn.Module, list[int]] = {}  # how many attentions preceded each call of a layer
    fitting = []

    def enter(layer: nn.Module, _: Any) -> None:
        entries.setdefault(layer, []).append(counter.count)

    def leave(layer: nn.Module, inputs: tuple, options: dict, output: Any) -> None:
        shaped = (isinstance(x, Tensor) and x.ndim == 3 and x.shape[:2] == batch.shape for x in (*inputs, output))
        if len(inputs) == 1 and not options and all(shaped):
            fitting.append(layer)

    with ExitStack() as hooks, counter:
        for layer in network.model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(leave, with_kwargs=True))
        whole = network.states(batch)

    late = [layer for layer in fitting if counter.count and entries[layer] == [counter.count]]
    inner = {part for layer in late for part in layer.modules() if part is not layer}
    tail = [layer for layer in late if layer not in inner]
    positions = torch.tensor([len(ids) - 1, batch.numel() - 1], device=whole.device)
    with only_at(tail, positions):
        spared = network.states(batch)
    return tail if (spared - whole)[:, -1].abs().max() <= 1e-5 * whole[:, -1].abs().max() else []


@contextmanager
def only_at(tail: list[nn.Module], positions: Tensor) -> Iterator[None]:
    """Each layer of `tail` computes `positions` of the flattened batch, and gives zeros for the others."""
    shapes = []

    def select(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        shapes.append(inputs[0].shape[:2])
        return inputs[0].flatten(0, 1)[positions][None]

    def spread(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        whole = output.new_zeros(*shapes.pop(), output.shape[-1])
        whole.flatten(0, 1)[positions] = output[0]
        return whole

    with ExitStack() as hooks:
        for layer in tail:
            hooks.enter_context(layer.register_forward_pre_hook(select))
            hooks.enter_context(layer.register_forward_hook(spread))
        yield
