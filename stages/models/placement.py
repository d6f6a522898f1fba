"""Loads a checkpoint where it fits: on one device, over several GPUs, or layer by layer from its files."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stages.messages import LoadError, UserError, in_units, say
from stages.models.budget import Budget
from stages.models.folder import StoredTensor
from stages.models.loading import DoesNotFit, Loaded, chosen_device, explained, load_pretrained
from stages.scoring.session import Job
from stages.util.libraries import loads_deferred_weights, without_hub_kernels
from stages.util.worker import free_memory

_UNPACKED_BY_LAYER = "compressed-tensors"


def load_where_it_fits(
    name: str,
    loader: Any,
    config: Any,
    stored: dict[str, StoredTensor],
    arguments: dict[str, Any],
    job: Job,
    quantizer: str | None,
) -> Loaded:
    """Take the fastest placement that has room. Loading itself needs some, so a placement can still fail."""
    if job.device == "auto":  # accelerate places the weights
        return load_pretrained(name, loader, name, arguments, job, quantizer)
    device, budget = chosen_device(job), Budget.of(config, job, job.options.dtype)
    width = 4 if job.options.dtype == "float32" else 2
    needed = sum(_loaded_bytes(key, tensor, width, quantizer) for key, tensor in stored.items())
    for placement in _resident_placements(needed, budget, device, job):
        try:
            loaded = load_pretrained(name, loader, name, arguments | placement, job, quantizer)
            if not placement or _is_spread(loaded, job):
                return loaded
            del loaded
        except DoesNotFit:
            pass
        except LoadError as error:
            # transformers hides the cause when it runs out of memory while it stacks a layer's experts.
            if device == "cpu" or "automatic conversion" not in str(error) or unreadable_weights(stored, quantizer):
                raise
        free_memory()
    if cause := unreadable_weights(stored, quantizer):
        allowed = job.max_memory or budget.for_weights(device, with_head=False)
        raise UserError(
            f"{name} needs {in_units(needed)} and may take only {in_units(allowed)}, but {cause} cannot be read layer "
            "by layer. Raise max_memory, or set device=auto."
        )
    if needed <= (job.max_memory or 0):
        raise UserError(f"{name} does not fit in memory. Lower max_memory, or leave it out.")
    return load_by_layer(name, loader, config, stored, job, job.max_memory or budget.for_layers(device))


def _resident_placements(needed: int, budget: Budget, device: str, job: Job) -> Iterator[dict[str, Any]]:
    """Arguments of `from_pretrained` that hold all the weights at once. An empty one is the job's own device."""
    import torch

    if job.max_memory:
        yield from [{}] if needed <= job.max_memory else []
        return
    fits_with_head = needed <= budget.for_weights(device)
    if fits_with_head:
        yield {}
    if job.device is None and torch.cuda.device_count() > 1:
        # Each GPU keeps room for the reference's head, since accelerate decides which one gets the model's.
        rooms = {index: budget.for_weights(f"cuda:{index}") for index in range(torch.cuda.device_count())}
        if needed <= sum(rooms.values()):
            yield {"device_map": "balanced", "max_memory": {index: room for index, room in rooms.items() if room}}
    if not fits_with_head and needed <= budget.for_weights(device, with_head=False):
        yield {}  # the reference's head then stays in RAM


def _is_spread(loaded: Loaded, job: Job) -> bool:
    """Whether the GPUs took every layer. accelerate cuts no layer in two, and leaves those that do not fit on disk."""
    devices = {weight.device for weight in loaded.module.parameters()}
    if any(device.type != "cuda" for device in devices):
        return False
    if job.title:
        say(f"The model is too large for the current GPU, so it runs on {', '.join(sorted(map(str, devices)))}.")
    return True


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


def load_by_layer(
    name: str, loader: Any, config: Any, stored: dict[str, StoredTensor], job: Job, max_memory: int
) -> Loaded:
    import torch

    from stages.models.pytorch.deferred import from_file
    from stages.models.pytorch.layers import Layers

    if cut := [one.path for one in stored.values() if one.offset + one.bytes > one.path.stat().st_size]:
        raise UserError(f"{cut[0]} is truncated. Download or save it again.")
    # The automatic class takes no weights from memory.
    with explained(name), without_hub_kernels(False), torch.device("meta"):
        empty = loader.from_config(copy.deepcopy(config), trust_remote_code=job.options.trust_remote_code)
    weights = {key: from_file(key, tensor) for key, tensor in stored.items()}
    arguments = {"config": empty.config, "state_dict": weights, "low_cpu_mem_usage": True}
    loaded = load_pretrained(name, type(empty), None, arguments, replace(job, device="cpu"))
    device = chosen_device(replace(job, device=None) if job.device == "auto" else job)
    return replace(loaded, layers=Layers(loaded.module, device, max_memory))
