"""The perplexity loops of the drop-in loaders.

They round as the originals do, in the dtype of the logits, so that a script's result does not move with its import.
`stages.perplexity` is the one that is exact, and needs less memory.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.messages import progress


@torch.no_grad()
def token_losses(model: Any, batch: Tensor, *, only_if_finite: bool = False) -> Tensor:
    """`[windows, tokens - 1]` losses. With `only_if_finite`, no windows if any logit is not finite."""
    logits = model(batch, use_cache=False).logits
    losses = _cross_entropy(logits, batch, "none").view(len(batch), -1)
    return losses[:0] if only_if_finite and not logits.isfinite().all() else losses


@torch.no_grad()
def perplexity_of_window_means(model: Any, windows: Tensor, device: Any, *, in_float32: bool = False) -> Tensor:
    """GPTQ's loop: each window's mean loss is taken in the logits' dtype, and only then made float32."""
    means = []
    for batch in with_progress(windows.split(1)):
        logits = model(batch.to(device), use_cache=False).logits
        means.append(_cross_entropy(logits.float() if in_float32 else logits, batch, "mean").float())
    return torch.stack(means).mean().exp()


def with_progress(batches: Any) -> Iterable[Tensor]:
    with progress("Evaluating", len(batches), "batch") as bar:
        for batch in batches:
            yield batch
            bar.update()


@contextmanager
def one_layer_at_a_time(model: nn.Module, device: Any) -> Iterator[None]:
    """Each of the model's blocks is on `device` only while it runs. The other weights move there for good."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks: Any = max(lists, key=lambda found: sum(weight.numel() for weight in found.parameters()), default=[])
    in_blocks = {module for block in blocks for module in block.modules()}
    for module in model.modules():
        if module not in in_blocks and in_blocks.isdisjoint(module.modules()):
            module.to(device)

    def fetch(block: nn.Module, _: Any) -> None:
        block.to(device)

    def put_back(block: nn.Module, *_: Any) -> None:
        block.cpu()

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(fetch))
            hooks.enter_context(block.register_forward_hook(put_back))
        yield


def _cross_entropy(logits: Tensor, batch: Tensor, reduction: str) -> Tensor:
    targets = batch[:, 1:].flatten().to(logits.device)
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets, reduction=reduction)
