"""Splits a causal model into a body and a head by watching one short forward pass, not by its layers' names."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from greenlet import getcurrent
from torch import Tensor, nn

from stages.messages import UserError
from stages.models.pytorch.forward import dtype_of, evaluating, own_logits
from stages.models.pytorch.plain import is_plain, is_plain_linear
from stages.scoring.devices import devices_of, offloaded_weight
from stages.scoring.head import Head

_SMALL, _HUGE = 2.0**-20, 2.0**40  # test logits: the model's output for them shows its scale and its cap
# Layers that choose a scale, or the outliers, over all the tokens of a batch.
_BATCH_WIDE = ("torch.ao.nn.quantized.dynamic.", "bitsandbytes.nn.modules.Linear8bitLt")


@dataclass(frozen=True)
class Network:
    model: nn.Module
    head: Head
    output_layer: nn.Module | None  # the body ends before this; None if the model must run to its logits
    head_device: torch.device
    tried: Tensor  # the logits of a few tokens, in two rows that go on differently after them
    spans_batch: bool = False  # whether its output for a token depends on other windows, or on padding

    def states(self, ids: Tensor, **arguments: Any) -> Tensor:
        """What `head` takes, for each position of a batch."""
        if self.output_layer is None:
            return own_logits(self.model, ids, **arguments)

        caller = getcurrent()  # other batches may be under way, if the model runs layer by layer

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if getcurrent() is caller:
                raise _BodyDone(inputs[0])

        with self.output_layer.register_forward_pre_hook(stop, prepend=True):
            try:
                own_logits(self.model, ids, **arguments)
            except _BodyDone as done:
                return done.args[0]
        raise RuntimeError("The model did not call its output layer, which it had called before.")


class _BodyDone(Exception):
    """Carries the head's input out of the forward pass."""


def split(model: nn.Module, ids: Tensor, vocab_size: int, exact: bool = False) -> Network:
    """The cheapest route that gives the model's own logits. `ids` are a few real tokens to try it on."""
    layer, plain_model = _output_layer(model), is_plain(model)
    with evaluating(model):
        network = _watch_head(model, layer, ids, vocab_size)
        _check_causal(model, network.tried, plain_model)
        plain_head = layer is not None and is_plain_linear(layer)  # some quantizers change it in the first pass
        if not plain_model and _spans_batch(model, ids, vocab_size):
            if not plain_head:  # it may be the head, which must then see each window whole
                network = replace(network, head=Head(network.head.width), output_layer=None)
            network = replace(network, spans_batch=True)
    if not plain_head or network.output_layer is None:
        return network
    weight, bias = (_weight_of(network.output_layer, name) for name in ("weight", "bias"))
    head = replace(network.head, module=None, weight=weight, bias=bias, exact=exact)
    return replace(network, head=head, head_device=devices_of(network.output_layer)[0])


def _weight_of(layer: nn.Module, name: str) -> Tensor | None:
    weight = getattr(layer, name)
    return offloaded_weight(layer, name).to(weight.dtype) if weight is not None and weight.is_meta else weight


def _spans_batch(model: nn.Module, ids: Tensor, vocab_size: int) -> bool:
    """Whether the first tokens' logits change with the rest of the batch by more than rounding explains.

    Each expert of a mixture multiplies however many tokens reach it, which changes its rounding. So the first batch is
    also compared with two that hold the same rows in other numbers, where any scale over the batch stays the same. For
    a dense model those give the very same bits.
    """
    if any(f"{type(layer).__module__}.{type(layer).__name__}".startswith(_BATCH_WIDE) for layer in model.modules()):
        return True
    kept, generator = (len(ids) + 1) // 2, torch.Generator().manual_seed(0)
    rows = torch.randint(vocab_size, (8, len(ids)), generator=generator, device="cpu").to(ids.device)
    rows[[0, 3], :kept] = ids[:kept]

    def starts(*batch: int) -> Tensor:
        return own_logits(model, rows[list(batch)])[:2, :kept].float().nan_to_num(0, 0, 0)

    first = starts(0, 1, 2, 2)
    rounding = max((starts(0, 1, 2, last) - first).abs().mean().item() for last in (0, 1))
    # One row may hold the batch's largest value, and so keep its scale. Each of two is therefore put among others.
    moved = torch.stack([starts(3, 4, 5, 6)[0], starts(4, 1, 6, 7)[1]])
    return (moved - first).abs().mean().item() > 4 * max(rounding, 1e-6 * first.abs().mean().item())


def _watch_head(model: nn.Module, layer: nn.Module | None, ids: Tensor, vocab_size: int) -> Network:
    """Split the model at `layer` if a trial batch shows that `layer` is the head. Otherwise use the whole model.

    The batch has three rows: the tokens; the same with another ending, to see that the model is causal; and one whose
    head output is replaced by a wide range of values, to see what the model does after its head. Real logits can be
    too small to show a cap that later ones would meet.
    """
    kept = (len(ids) + 1) // 2
    batch = torch.stack([ids, torch.cat([ids[:kept], (ids[kept:] - 1) % vocab_size]), ids])
    calls: list[tuple[Tensor, Tensor]] = []
    entered: list[Tensor] = []

    def watch(_: nn.Module, __: Any, output: Any) -> Any:
        if not entered or not isinstance(output, Tensor) or output.ndim != 3 or output.shape[:2] != batch.shape:
            return output
        output = output.float().clone()
        output[2] = torch.linspace(-200, 200, output[2].numel(), device=output.device).view_as(output[2])
        output[2, 0, 0], output[2, -1, -1] = _SMALL, _HUGE
        calls.append((entered[-1], output.to("cpu", copy=True)))  # the device may have little room
        return output

    with ExitStack() as hooks:
        if layer is not None:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, xs: entered.extend(xs[:1]), prepend=True))
            hooks.enter_context(layer.register_forward_hook(watch))
        try:
            logits = own_logits(model, batch)
        except RuntimeError:
            if not calls:
                raise
            hooks.close()  # the layer was not the last, and the next one refused float32
            calls.clear()
            logits = own_logits(model, batch)

    device, logits = logits.device, logits.cpu()
    network = Network(model, Head(logits.shape[-1]), None, device, logits[:2, :kept])
    if layer is not None and len(calls) == len(entered) == 1 and calls[0][1].shape == logits.shape:
        states, raw = calls[0]
        head = _matching_head(layer, raw, logits.float())
        if head is not None:
            return replace(network, head=head, output_layer=layer, head_device=states.device)
    return network


def _output_layer(model: nn.Module) -> nn.Module | None:
    """A guess at the head, which `split` then checks."""
    stated = model.get_output_embeddings() if hasattr(model, "prepare_inputs_for_generation") else None  # type: ignore[operator]
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return stated if stated is not None else next(reversed(linear), None)


def _matching_head(layer: nn.Module, raw: Tensor, logits: Tensor) -> Head | None:
    """The head that turns the output layer's `raw` values into the model's `logits`, if any does."""
    scale, top = logits[2, 0, 0].item() / _SMALL, logits[2, -1, -1].item()
    if not (scale > 0 and top > 0):
        return None
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    own = Head(raw.shape[-1], module=layer, scale=scale, cap=top if top < scale * _HUGE / 2 else None)
    return own if torch.allclose(own.finish(raw), logits, rtol=1e-5, atol=1e-6) else None


def _check_causal(model: nn.Module, logits: Tensor, plain: bool) -> None:
    first, second = logits.float().log_softmax(-1)
    # Generous, since routing among experts and quantized activations make a row's rounding depend on later tokens.
    rounding = 0.01 if dtype_of(model) in ("float32", "float64") and plain else 0.25
    if (first - second).abs().nan_to_num(0, 0).mean() > rounding:
        raise UserError(
            f"{type(model).__name__} is not a causal language model: its predictions change with later tokens, as a "
            "masked model's do, so its perplexity would mean nothing. Use a left-to-right model."
        )
