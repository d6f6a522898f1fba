"""Kernels from the hub, which transformers 5 puts into a model that its caller loads on a GPU.

A kernel replaces the `forward` of a layer, or of a function that the layer calls. Its build has a fixed identifier, so
it counts as a library's code. A model that is loaded by name has no such kernels.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


def kernel_of(function: Any) -> str | None:
    """The identifier of the build that this function belongs to, if it is a kernel's."""
    package = getattr(function, "__globals__", {}).get("__name__", "")
    for kernel in getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)():
        if f"{package}.".startswith(f"{kernel.module.__name__}."):
            return getattr(getattr(kernel, "metadata", None), "id", kernel.module.__name__)
    return None


def kernels_in(model: nn.Module) -> list[str]:
    return sorted({str(kernel_of(vars(layer)[name])) for layer, name in _replaced(model)})


@contextmanager
def without_kernels(model: nn.Module) -> Iterator[None]:
    """Run transformers' own layers. A kernel hides its matrix products, and may have no backward pass."""
    with ExitStack() as stack:
        for layer, name in list(_replaced(model)):
            stack.callback(setattr, layer, name, vars(layer)[name])
            setattr(layer, name, type(layer).forward.__get__(layer))
        yield


def _replaced(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each layer or function that runs a kernel, and the attribute that holds it. accelerate renames `forward`."""
    for module in model.modules():
        for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
            names = [name for name in ("forward", "_old_forward") if name in vars(layer)]
            yield from ((layer, name) for name in names if kernel_of(vars(layer)[name]))
