"""Calls any torch model for its logits, and reads what can be told of it without running it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from stages.messages import UserError


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with each submodule's own mode given back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    # Not inference_mode: a tensor that the model caches under it would break the caller's next backward pass.
    with torch.no_grad(), ExitStack() as stack:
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
    logits = logits_in(output)
    if isinstance(logits, Tensor) and logits.ndim == 3 and virtual_tokens(model):
        logits = logits[:, -ids.shape[1] :]  # a learned prompt comes first, and has logits of its own
    if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
        shape = list(logits.shape) if isinstance(logits, Tensor) else "no logits"
        raise UserError(
            f"{type(model).__name__} does not map ids to logits shaped [windows, tokens, vocabulary]: for "
            f"{list(ids.shape)} it gave {shape}. Pass a whole causal language model, which scores every position."
        )
    return logits


def logits_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits")
    if isinstance(output, tuple | list) and not hasattr(output, "logits"):
        return output[0]
    return getattr(output, "logits", output)


def virtual_tokens(model: nn.Module) -> int:
    """The length of the learned prompt that a peft model puts before its input."""
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


def input_size(model: nn.Module) -> int | None:
    """How many ids the model takes, if that can be told without running it. A bad id would end a CUDA context."""
    with suppress(AttributeError, NotImplementedError):
        return model.get_input_embeddings().num_embeddings  # type: ignore[operator]
    return max((layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)), default=None)


def dtype_of(model: nn.Module) -> str | None:
    """The type of the first ordinary weight, as a rule the embedding, which quantizers leave in the working type."""
    dtypes = (weight.dtype for weight in model.parameters() if weight.is_floating_point() and weight.itemsize > 1)
    return next((str(dtype).removeprefix("torch.") for dtype in dtypes), None)
