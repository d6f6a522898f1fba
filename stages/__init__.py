"""Calibration samples and comparable perplexities from one cached pipeline."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stages import messages
from stages.messages import UserError

if TYPE_CHECKING:
    from stages.api import (
        allocate,
        build,
        calibration,
        compare,
        load_results,
        perplexity,
        results,
        sensitivity,
        table,
        write_report,
    )
    from stages.compat.aqlm import get_loaders, set_seed
    from stages.compat.gptq_triton import get_dataset
    from stages.export.arrays import load_array

__all__ = [
    "UserError",
    "allocate",
    "build",
    "calibration",
    "compare",
    "get_dataset",
    "get_loaders",
    "load_array",
    "load_results",
    "messages",
    "perplexity",
    "results",
    "sensitivity",
    "set_seed",
    "table",
    "write_report",
]
_MODULES = {
    "get_dataset": "compat.gptq_triton",
    "get_loaders": "compat.aqlm",
    "load_array": "export.arrays",
    "set_seed": "compat.aqlm",
}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that a stage command does not wait for torch."""
    if name == "__version__":
        return import_module("importlib.metadata").version("lmstages")
    if name not in __all__:
        raise AttributeError(f"module 'stages' has no attribute {name!r}")
    return getattr(import_module(f"stages.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
