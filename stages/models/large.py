"""Decides whether a checkpoint fits its device, and loads one that does not with its weights left in their files."""

import copy
from dataclasses import replace
from typing import Any

from stages.messages import UserError, in_units
from stages.models.folder import StoredTensor
from stages.models.loading import Loaded, chosen_device, explained, load_pretrained
from stages.scoring.session import Job
from stages.util.libraries import available_memory, loads_deferred_weights

USABLE_SHARE = 0.85  # of the free memory; the rest is for a batch's activations
_UNPACKED_BY_LAYER = "compressed-tensors"


def memory_if_too_little(name: str, stored: dict[str, StoredTensor], job: Job, quantizer: str | None) -> int | None:
    """The bytes that the model may take, if its weights need more."""
    if job.device == "auto":  # accelerate places the weights
        return None
    allowed = job.max_memory or int(USABLE_SHARE * _free_bytes(chosen_device(job)))
    width = 4 if job.options.dtype == "float32" else 2
    needed = sum(_loaded_bytes(key, tensor, width, quantizer) for key, tensor in stored.items())
    if needed <= allowed:
        return None
    if not (cause := unreadable_weights(stored, quantizer)):
        return allowed
    raise UserError(
        f"{name} needs {in_units(needed)} and may take only {in_units(allowed)}, but {cause} cannot be read layer by "
        "layer. Raise max_memory, or set device=auto."
    )


def unreadable_weights(stored: dict[str, StoredTensor], quantizer: str | None) -> str | None:
    """The kind of weights that keeps the checkpoint from being read layer by layer, if any does."""
    if quantizer not in (None, _UNPACKED_BY_LAYER):
        return f"weights that are quantized with {quantizer}"
    if not all(tensor.dtype for tensor in stored.values()):
        return "weights that are not saved as safetensors"
    return None if loads_deferred_weights() else "weights that transformers 4 loads"


def _loaded_bytes(name: str, tensor: StoredTensor, width: int, quantizer: str | None) -> int:
    if tensor.float_width:
        return tensor.bytes // tensor.float_width * width
    if quantizer != _UNPACKED_BY_LAYER:
        return tensor.bytes
    return tensor.bytes * width * (2 if name.endswith("packed") else 1)  # packed values are taken to have 4 bits


def _free_bytes(device: str) -> int:
    import torch

    if not device.startswith("cuda"):
        return available_memory()
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(torch.zeros(1, device=device).device)[0] + unused


def load_by_layer(
    name: str, loader: Any, config: Any, stored: dict[str, StoredTensor], job: Job, max_memory: int
) -> Loaded:
    import torch

    from stages.models.pytorch.deferred import from_file
    from stages.models.pytorch.layers import Layers

    if cut := [one.path for one in stored.values() if one.offset + one.bytes > one.path.stat().st_size]:
        raise UserError(f"{cut[0]} is truncated. Download or save it again.")
    with explained(name), torch.device("meta"):  # the automatic class takes no weights from memory
        empty = loader.from_config(copy.deepcopy(config), trust_remote_code=job.options.trust_remote_code)
    weights = {key: from_file(key, tensor) for key, tensor in stored.items()}
    arguments = {"config": empty.config, "state_dict": weights, "low_cpu_mem_usage": True}
    loaded = load_pretrained(name, type(empty), None, arguments, replace(job, device="cpu"))
    return replace(loaded, layers=Layers(loaded.module, chosen_device(job), max_memory))
