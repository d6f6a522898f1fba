"""Loads a model with transformers, and checks that it has all of its weights and that it used all of the files'."""

import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from stages.messages import LoadError, UserError
from stages.models.context import text_setting
from stages.models.folder import NOT_A_WEIGHT, StoredTensor, float_width
from stages.scoring.session import Job, Session, is_out_of_memory
from stages.util.files import TemporaryFolder
from stages.util.hub import show_download_bars
from stages.util.libraries import (
    check_torch_is_enabled,
    dtype_option,
    mismatched_names,
    quantizer_packages,
    without_hub_kernels,
)

_OF_A_QUANTIZER = re.compile(r"scale|zero|quant|amax|packed|lora_")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


class DoesNotFit(UserError):
    """Loading ran out of memory."""


@dataclass(frozen=True)
class Loaded:
    module: Any
    left_out: list[str]  # the checkpoint's tensors that belong to a separate part, such as a draft head
    size_bytes: int | None = None
    layers: Any = None  # if the weights are read layer by layer, the `Layers` that reads them

    def measured(self, stored: dict[str, StoredTensor], is_quantized: bool) -> "Loaded":
        """Add the model's size. A quantized checkpoint is measured in its files, since loading may unpack it."""
        from stages.models.pytorch.size import tied_names, weight_bytes

        if not is_quantized:
            return replace(self, size_bytes=weight_bytes(self.module, float_width(stored)))
        skipped = {*self.left_out, *(name for names in tied_names(self.module) for name in _repeated(names, stored))}
        return replace(self, size_bytes=sum(stored[name].bytes for name in stored.keys() - skipped) or None)

    def start(self, job: Job) -> Session:
        from stages.models.pytorch.layers import LayeredSession
        from stages.models.pytorch.session import TorchSession

        arguments = (self.module, job, self.size_bytes)
        session = LayeredSession(*arguments, self.layers) if self.layers else TorchSession(*arguments)
        if self.left_out:
            session.facts.notes.append(
                f"Loading left out {len(self.left_out)} tensors that are no part of the language model, such as "
                f"{self.left_out[0]}."
            )
        return session


def _repeated(names: list[str], stored: dict[str, StoredTensor]) -> list[str]:
    """The names under which the files hold a second copy of a tied weight."""
    return [name for name in names if name in stored][1:]


def load_pretrained(
    name: str, loader: Any, place: str | None, arguments: dict[str, Any], job: Job, quantizer: str | None = None
) -> Loaded:
    """`loader.from_pretrained(place, **arguments)`, in the job's dtype and on its device. Messages call it `name`."""
    check_torch_is_enabled()
    device = chosen_device(job)
    arguments = arguments | dtype_option(str(job.options.dtype))
    if device != "cpu" or quantizer:
        arguments.setdefault("device_map", device)  # each weight goes straight there, so the model need not fit in RAM
    if device == "auto":
        offload = TemporaryFolder()
        arguments["offload_folder"] = str(offload.path)
    with explained(name, quantizer), _without_loading_bar(), without_hub_kernels(bool(quantizer)) as no_kernels:
        # Weights of other shapes are refused below, by name.
        model, report = loader.from_pretrained(
            place, output_loading_info=True, ignore_mismatched_sizes=True, **no_kernels, **arguments
        )
    if device == "auto":
        weakref.finalize(model, lambda: offload.remove())  # this keeps the folder for as long as the model
    return Loaded(model, _check_loading(name, model, report))


@contextmanager
def _without_loading_bar() -> Iterator[None]:
    """Hide transformers' bar for loading weights. Its own switch would hide the bars of downloads too."""
    from transformers.utils import logging

    was_shown = logging.is_progress_bar_enabled()
    if was_shown:
        logging.disable_progress_bar()
        show_download_bars()
    try:
        yield
    finally:
        if was_shown:
            logging.enable_progress_bar()


@contextmanager
def explained(name: str, quantizer: str | None = None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers, safetensors and each quantizer raise kinds of their own
        if is_out_of_memory(error):
            raise DoesNotFit(f"{name} does not fit in memory. Set max_memory, or dtype=bfloat16.") from None
        cause = str(error).strip().partition("\nModel type should be")[0][:600]
        advice = (
            "Set `model` to a hub id, a GGUF file, or a folder written by save_pretrained with its config and weights."
        )
        if quantizer and isinstance(error, ImportError):
            advice = f"It is quantized with {quantizer}, which needs: pip install {quantizer_packages(quantizer)}"
        raise LoadError(f"Cannot load {name} as a causal language model: {cause}\n{advice}") from error


def check_peft_is_installed(name: str) -> None:
    if find_spec("peft") is None:
        raise LoadError(f"{name} holds an adapter, which needs peft: install lmstages with its `adapters` extra.")


def chosen_device(job: Job) -> str:
    """The job's device, or `auto`. CUDA's has its number, since transformers and other threads would take GPU 0."""
    import torch

    device = job.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "auto":
        return device
    try:
        if device == "cuda":
            device = f"cuda:{torch.cuda.current_device()}"
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        if is_out_of_memory(error):  # the other GPUs may have room
            return device
        cause = str(error).partition("\n")[0][:200]
        raise LoadError(f"device={device} cannot be used here ({cause}). Leave it unset, or use cpu or auto.") from None
    return device


def _check_loading(name: str, model: Any, report: dict[str, Any]) -> list[str]:
    """Refuse a model with missing or mismatched weights. Returns the unused tensors of separate parts."""
    if misshapen := mismatched_names(report):
        raise LoadError(
            f"{name} has weights of other shapes than its config.json gives, such as {misshapen[0]}. "
            "Save the config and the weights together, with save_pretrained."
        )
    if missing := sorted(report["missing_keys"]):
        raise LoadError(
            f"{name} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]}, so "
            "random ones would be scored. Save the whole causal language model; if another library packed its "
            "weights, load it with that library and pass it to stages.perplexity."
        )
    unused = sorted(key for key in report["unexpected_keys"] if not NOT_A_WEIGHT.search(key))
    refuse_unused(name, [key for key in unused if not _is_a_separate_part(key, model)])
    return unused


def refuse_unused(name: str, unused: Iterable[str], advice: str | None = None) -> None:
    if unused := sorted(unused):
        advice = advice or (
            "Its config must describe all of its weights, quantized ones included. Otherwise load it with the library "
            "that wrote it, and pass it to stages.perplexity."
        )
        raise LoadError(
            f"Loading {name} left {len(unused)} of its tensors unused, such as {unused[0]}, so the score would not "
            f"be this model's own. {advice}"
        )


def _is_a_separate_part(key: str, model: Any) -> bool:
    """Whether the tensor belongs to a module beside the language model, such as a draft head or a vision tower."""
    from torch import nn

    owner, path = model, key.split(".")
    if not hasattr(model, path[0]) and hasattr(model.base_model, path[0]):  # saved without the outer model's prefix
        owner = model.base_model
    while path[0] in dict(owner.named_children()) and len(path) > 1:
        owner = owner.get_submodule(path.pop(0))
    if isinstance(owner, nn.ModuleList):  # a layer past the last
        return any(text_setting(model.config, name) for name in _DRAFT_LAYERS)
    is_whole_model = hasattr(owner, "base_model_prefix")
    return is_whole_model and len(path) > 1 and not _OF_A_QUANTIZER.search(path[0])
