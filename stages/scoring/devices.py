"""Finds a model's devices, and avoids page faults on a CPU and waits for copies on a GPU."""

from collections.abc import Iterable
from functools import cache
from itertools import chain

import torch
from torch import Tensor, nn

from stages.messages import say


def devices_of(model: nn.Module) -> list[torch.device]:
    """The devices that compute, the one that takes the ids first. Offloaded weights run where accelerate says."""
    found = []
    for module in model.modules():
        hooked = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if hooked is not None:
            found.append(torch.device(hooked))
        found += [tensor.device for tensor in chain(module.parameters(False), module.buffers(False))]
    devices = [device for device in dict.fromkeys(found) if device.type != "meta"]
    return devices if devices else [torch.device("cpu")]


def advise_on_device(devices: list[torch.device], asked: str | None, dtype: str | None) -> None:
    """Say so if another setting would be several times faster on this machine."""
    gpus = [device for device in devices if device.type == "cuda"]
    if dtype == "bfloat16" and any(torch.cuda.get_device_capability(gpu) < (8, 0) for gpu in gpus):
        say(
            "This GPU has no fused attention for bfloat16, so it is slow and needs more memory. dtype=float16 has "
            "neither drawback, though its losses differ a little and some models overflow in it."
        )
    if asked is None and all(device.type == "cpu" for device in devices) and torch.backends.mps.is_available():
        say("The model runs on the CPU. device=mps would use this Mac's GPU, as would a model in memory that is on it.")


def offloaded_weight(layer: nn.Module, name: str) -> Tensor:
    """A weight that accelerate keeps in RAM or on disk, and that the layer holds only as an empty stand-in."""
    return layer._hf_hook.weights_map[name]  # type: ignore[union-attr,index]


def keep_freed_memory() -> None:
    """Stop each layer's tensors from being returned to the kernel, only to be faulted in again page by page.

    glibc keeps up to twice the largest block that it has seen freed, for blocks under 32 MiB. This frees one,
    as any tensor of that size would; `mallopt` would fix the caller's settings for good.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. On CUDA the copy has its own stream, so it overlaps the queued batches."""
    if device.type != "cuda":
        return tensor.to(device)
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    copy.record_stream(computing)
    return copy


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host, which may be read after `wait`."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def wait(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
