"""Calls any torch model for its logits, and reads what can be told of it without running it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from stages.messages import UserError
from stages.models.context import text_setting
from stages.scoring.devices import devices_of


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, under an attention that applies the model's cap. Both are undone afterwards."""
    # Not inference_mode: a tensor that the model caches under it would break the caller's next backward pass.
    with torch.no_grad(), ExitStack() as stack:
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code ignores or keeps our hooks
        for layer in model.modules():
            set_until_exit(stack, layer, "training", False)
            config = vars(layer).get("config")
            # torch's fused attention cannot cap its logits, and transformers then leaves out Gemma 2's cap.
            if (
                getattr(config, "attn_logit_softcapping", None)
                and getattr(config, "_attn_implementation", "") == "sdpa"
            ):
                set_until_exit(stack, config, "_attn_implementation", "eager")
        yield


def set_until_exit(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def keeping_rope(model: nn.Module) -> Iterator[None]:
    """Undo what a long input does to dynamic RoPE, which would keep that input's frequencies for shorter ones."""
    with ExitStack() as stack:
        for layer in model.modules():
            if any("inv_freq" in name for name in layer._buffers):
                restore_at_exit(stack, vars(layer), layer._buffers)
        yield


def restore_at_exit(stack: ExitStack, *states: dict[str, Any]) -> None:
    for state in states:
        stack.callback(_restore, state, dict(state))


def _restore(state: dict[str, Any], before: dict[str, Any]) -> None:
    state.clear()
    state.update(before)


def own_logits(model: nn.Module, ids: Tensor, **arguments: Any) -> Tensor:
    logits = logits_in(_call(model, ids, arguments))
    if isinstance(logits, Tensor) and logits.ndim == 3 and virtual_tokens(model):
        logits = logits[:, -ids.shape[1] :]  # a learned prompt comes first, and has logits of its own
    if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
        shape = list(logits.shape) if isinstance(logits, Tensor) else "no logits"
        raise UserError(
            f"{type(model).__name__} does not map ids to logits shaped [windows, tokens, vocabulary]: for "
            f"{list(ids.shape)} it gave {shape}. Pass a whole causal language model, which scores every position."
        )
    return logits


def _call(model: nn.Module, ids: Tensor, arguments: dict[str, Any]) -> Any:
    """Call the model without a KV cache, unless its layers share keys and values through one, as Gemma 3n's do."""
    if not hasattr(model, "prepare_inputs_for_generation"):
        return model(ids, **arguments)
    with ExitStack() as stack:
        for layer in model.modules():
            if "recurrent_states" in vars(layer):  # RecurrentGemma keeps the last batch's state in its layers
                set_until_exit(stack, layer, "recurrent_states", None)
        use_cache = bool(text_setting(getattr(model, "config", None), "num_kv_shared_layers"))
        return model(ids, use_cache=use_cache, **arguments)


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


def running_dtype(model: nn.Module) -> str | None:
    """`dtype_of`, and the type of the products too where the caller has turned autocast on."""
    one = torch.ones(1, 1, dtype=torch.float32, device=devices_of(model)[0])
    dtype, product = dtype_of(model), str(torch.mm(one, one).dtype).removeprefix("torch.")
    return dtype if product in ("float32", dtype) or dtype is None else f"{dtype}+{product}-autocast"
