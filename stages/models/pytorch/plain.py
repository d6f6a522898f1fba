"""Whether a model's layers do only what their classes in torch and transformers say. Shortcuts rest on that.

Quantizers change a layer by a subclass, a hook, a replaced `forward` or a tensor subclass. Comparing outputs cannot
rule those out, since in half precision rounding hides them.
"""

import builtins
import sys
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from stages.models.pytorch.deferred import is_ordinary
from stages.models.pytorch.hub_kernels import kernel_of

# Their hooks move or record tensors, or compile the model, and change no value.
_TRUSTED_HOOKS = ("accelerate.", "transformers.utils.", "torch._dynamo.", "stages.models.pytorch.layers")
_ORDINARY_CODE = ("torch.nn.modules.", "torch.utils.", "transformers.", "kernels.", "peft.")
_MODEL_LIBRARIES = {"accelerate", "kernels", "peft", "torch", "transformers"}
_THEIR_IMPORTS = {"huggingface_hub", "requests", "safetensors", "tqdm", "typing_extensions"}
_LIBRARIES = _MODEL_LIBRARIES | _THEIR_IMPORTS | sys.stdlib_module_names
# The modules of transformers that a model's own file calls during a forward pass.
_HELPER_MODULES = ["cache_utils", "masking_utils", "modeling_attn_mask_utils", "modeling_rope_utils"]
_HELPER_MODULES += ["integrations.sdpa_attention", "integrations.flash_attention", "integrations.moe"]
_QUANTIZED_LAYERS = ("transformers.integrations.",)


def hooks(model: nn.Module) -> list[tuple[str, int]]:
    """The layer and identity of each forward hook and replaced `forward` that could change the model's output."""
    registry = torch.nn.modules.module
    found = [("", registry._global_forward_hooks | registry._global_forward_pre_hooks)]
    for name, layer in model.named_modules():
        attached = {**layer._forward_hooks, **layer._forward_pre_hooks}
        # accelerate replaces `forward` to move tensors, and keeps the one that it calls as `_old_forward`.
        forward = vars(layer).get("_old_forward" if hasattr(layer, "_hf_hook") else "forward")
        if forward is not None and forward != MethodType(type(layer).forward, layer) and not kernel_of(forward):
            attached[id(forward)] = forward
        found.append((name, attached))
    return [
        (name, identity)
        for name, attached in found
        for identity, hook in attached.items()
        if not package_of(hook).startswith(_TRUSTED_HOOKS)
    ]


def is_plain(model: nn.Module) -> bool:
    """Whether every layer runs the code of torch, transformers or peft, on ordinary weights."""
    for layer in model.modules():
        if not package_of(type(layer).forward).startswith(_ORDINARY_CODE):
            return False
        if type(layer).__module__.startswith(_QUANTIZED_LAYERS):
            return False
    return all(map(is_ordinary, model.parameters())) and not hooks(model)


def runs_only_library_code(model: nn.Module) -> bool:
    """Whether the model is plain, and no method, attention function or function that they call by name is replaced."""
    from transformers import modeling_utils

    classes = {kind for layer in model.modules() for kind in type(layer).__mro__}
    helpers = {sys.modules.get(f"transformers.{name}") for name in _HELPER_MODULES} - {None}
    classes |= {value for helper in helpers for value in vars(helper).values() if _is_defined_in(value, helper)}
    files = {sys.modules.get(kind.__module__) for kind in classes} - {None, builtins}
    namespaces = [vars(holder) for holder in (*model.modules(), *classes, *files, *helpers, nn.functional, torch)]
    namespaces.append(dict(vars(torch.Tensor)))
    namespaces.append(getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", {}))
    functions = [value for names in namespaces for value in names.values() if callable(value)]
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():  # modes intercept operations
        return False
    return is_plain(model) and all(map(is_library_code, functions))


def is_library_code(function: Any) -> bool:
    return _origin(function).partition(".")[0] in _LIBRARIES


def _is_defined_in(value: Any, module: Any) -> bool:
    return isinstance(value, type) and value.__module__ == module.__name__


def _origin(function: Any) -> str:
    if isinstance(function, partial):
        return _origin(function.func)
    return package_of(function) or (function if isinstance(function, type) else type(function)).__module__


def is_plain_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and is_ordinary(getattr(layer, "weight", None)) and is_plain(layer)


def package_of(function: Any) -> str:
    """Where the code lives. `__module__` would not do, since `functools.wraps` copies it to a user's wrapper."""
    return getattr(function, "__globals__", {}).get("__name__", "")
