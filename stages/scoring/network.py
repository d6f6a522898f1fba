"""Splits a causal model into a body and a head by watching one short forward pass, not by its layers' names."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stages.messages import UserError
from stages.scoring.gelu import fused_gelu
from stages.scoring.head import Head

_SMALL, _HUGE = 2.0**-20, 2.0**40  # test logits: the model's output for them shows its scale and its cap


@dataclass(frozen=True)
class Network:
    model: nn.Module
    head: Head
    output_layer: nn.Module | None  # the body ends before this; None if the model must run to its logits
    sample: Tensor  # the states of a few real positions

    @property
    def head_device(self) -> torch.device:
        return self.sample.device if self.head.weight is None else self.head.weight.device

    def states(self, ids: Tensor) -> Tensor:
        """What `head` takes, for each position of a batch."""
        if self.output_layer is None:
            return own_logits(self.model, ids)

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise _BodyDone(inputs[0])

        with self.output_layer.register_forward_pre_hook(stop, prepend=True):
            try:
                own_logits(self.model, ids)
            except _BodyDone as done:
                return done.args[0]
        raise RuntimeError("The model did not call its output layer, which it had called before.")


class _BodyDone(Exception):
    """Carries the head's input out of the forward pass."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with each submodule's own mode given back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    # Not inference_mode: a tensor that the model caches under it would break the caller's next backward pass.
    with torch.no_grad(), fused_gelu(model), ExitStack() as stack:
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code ignores or keeps our hooks
        try:
            for module, _ in modes:
                module.training = False
            yield
        finally:
            for module, training in modes:
                module.training = training


def own_logits(model: nn.Module, ids: Tensor) -> Tensor:
    output = model(ids, use_cache=False) if hasattr(model, "prepare_inputs_for_generation") else model(ids)
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list) and not hasattr(output, "logits"):
        output = output[0]
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
        raise UserError(
            f"{type(model).__name__} does not map ids to logits shaped [windows, tokens, vocabulary]. "
            "Pass the whole causal language model, with its head."
        )
    return logits


def split(model: nn.Module, ids: Tensor, vocab_size: int) -> Network:
    """The cheapest route that gives the model's own logits on `ids`, a few real tokens.

    The batch has three rows: the tokens; the same with another ending, to see that the model is causal; and one whose
    head output is replaced by a wide range of values, to see what the model does after its head. Real logits can be
    too small to show a cap that later ones would meet.
    """
    kept = (len(ids) + 1) // 2
    batch = torch.stack([ids, torch.cat([ids[:kept], (ids[kept:] - 1) % vocab_size]), ids])
    layer = _output_layer(model)
    calls: list[tuple[Tensor, Tensor]] = []
    entered: list[Tensor] = []

    def watch(_: nn.Module, __: Any, output: Any) -> Any:
        if not entered or not isinstance(output, Tensor) or output.ndim != 3 or output.shape[:2] != batch.shape:
            return output
        output = output.float().clone()
        output[2] = torch.linspace(-200, 200, output[2].numel(), device=output.device).view_as(output[2])
        output[2, 0, 0], output[2, -1, -1] = _SMALL, _HUGE
        calls.append((entered[-1], output.clone()))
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
    _check_causal(model, logits[:2, :kept])

    if layer is not None and len(calls) == len(entered) == 1 and calls[0][1].shape == logits.shape:
        states, raw = calls[0]
        head = _matching_head(layer, states[0], raw, logits.to(raw.device, torch.float32))
        if head is not None:
            return Network(model, head, layer, states[0])
    return Network(model, Head(logits.shape[-1]), None, logits[0])


def _output_layer(model: nn.Module) -> nn.Module | None:
    """A guess at the head, which `split` then checks."""
    stated = model.get_output_embeddings() if hasattr(model, "prepare_inputs_for_generation") else None  # type: ignore[operator]
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return stated if stated is not None else next(reversed(linear), None)


def _matching_head(layer: nn.Module, states: Tensor, raw: Tensor, logits: Tensor) -> Head | None:
    """The cheapest head that turns the output layer's `raw` values into the model's `logits`, if any does."""
    scale, top = logits[2, 0, 0].item() / _SMALL, logits[2, -1, -1].item()
    if not (scale > 0 and top > 0):
        return None
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    own = Head(raw.shape[-1], module=layer, scale=scale, cap=top if top < scale * _HUGE / 2 else None)
    if not torch.allclose(own.finish(raw), logits, rtol=1e-5, atol=1e-6):
        return None
    weight: Any = getattr(layer, "weight", None)
    # Subclasses, tensor subclasses and hooks are how quantizers and offloading change what a linear layer does.
    plain = type(layer) is nn.Linear and type(weight) is nn.Parameter and not weight.is_meta
    if plain and not layer._forward_hooks and not layer._forward_pre_hooks:
        fused = replace(own, module=None, weight=weight, bias=layer.bias)  # type: ignore[arg-type]
        if same_logits(fused.logits(states.to(weight.device)), logits[0]):
            return fused
    return own


def same_logits(ours: Tensor, theirs: Tensor) -> bool:
    """Equal but for the rounding of one matrix product in the dtype of `ours`."""
    rounding = max(1e-5, 2 * torch.finfo(ours.dtype).eps)
    theirs = theirs.to(ours.device, torch.float32)
    return bool((ours.float() - theirs).abs().max() <= rounding * theirs.abs().max())


def _check_causal(model: nn.Module, logits: Tensor) -> None:
    first, second = logits.float().log_softmax(-1)
    # Generous, since routing among experts makes a row's rounding depend on the rest of the batch.
    rounding = 0.01 if dtype_of(model) in ("float32", "float64") else 0.25
    if (first - second).abs().nan_to_num(0, 0).mean() > rounding:
        raise UserError(
            f"{type(model).__name__} is not a causal language model: its predictions change with later tokens, as a "
            "masked model's do, so its perplexity would mean nothing. Use a left-to-right model."
        )


def input_size(model: nn.Module) -> int | None:
    """How many ids the model takes, if that can be told without running it. A bad id would end a CUDA context."""
    with suppress(AttributeError, NotImplementedError):
        return model.get_input_embeddings().num_embeddings  # type: ignore[operator]
    return max((layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)), default=None)


def dtype_of(model: nn.Module) -> str:
    """The type of the first ordinary weight, as a rule the embedding, which quantizers leave in the working type."""
    dtypes = (weight.dtype for weight in model.parameters() if weight.is_floating_point() and weight.itemsize > 1)
    return str(next(dtypes, torch.float32)).removeprefix("torch.")
