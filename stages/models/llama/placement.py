"""Which of a GGUF file's layers go to the GPU, and where its logits then become losses."""

import re
import shlex
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from stages.models.budget import reference_head_bytes, usable_bytes
from stages.models.llama.build import Build, single_gpu, uses_gpu
from stages.models.llama.process import output_of
from stages.scoring.run_options import cache_types
from stages.scoring.session import Job
from stages.util.gguf_file import Gguf

MARGIN = 2**30  # bytes that llama.cpp itself leaves free on each GPU
_TORCH_CONTEXT = 2**29  # bytes
_SOFTMAX_COPIES = 4  # of a step's logits: the model's, the reference's, their difference and a block of the head
_EXPERTS = r"blk\.{}\.ffn_(up|down|gate|gate_up)_(ch|)exps"


@dataclass(frozen=True)
class Placement:
    devices: list[str] | None  # None: llama.cpp's choice
    layers: int
    split: list[float] = field(default_factory=list)  # each GPU's share of the layers
    overrides: list[tuple[str, str]] = field(default_factory=list)  # patterns of tensors, each with its buffer
    is_guess: bool = False  # nothing has said that the layers fit

    def with_fewer_layers(self) -> "Placement":
        return replace(self, layers=self.layers * 3 // 4, is_guess=self.layers > 1)


def choose_placement(build: Build, file: Gguf, job: Job, sizes: list[int]) -> Placement:
    """What the job asks for, or else what llama.cpp would choose. `sizes` are n_ctx, n_batch and n_ubatch."""
    if not uses_gpu(job.options):
        return Placement([], 0)
    gpu, blocks = single_gpu(job.device), file.setting("block_count") or 0
    experts = [(_EXPERTS.format(layer), "CPU") for layer in range(min(job.cpu_moe or 0, blocks))]
    everything = Placement([gpu] if gpu else None, blocks + 1, overrides=experts, is_guess=True)
    if job.gpu_layers is not None:
        return replace(everything, layers=job.gpu_layers, is_guess=False)
    if job.cpu_moe is not None or not (program := build.program("llama-fit-params")):
        return everything
    flags: dict[str, Any] = dict(zip(("-c", "-b", "-ub"), sizes, strict=False))
    flags |= dict(zip(("-ctk", "-ctv"), cache_types(str(job.options.kv_cache)), strict=True))
    flags |= {"-m": file.paths[0], "-fa": "on", "-fitt": margin_in_mib(job, sizes[1])}
    done = output_of(program, *(word for pair in flags.items() for word in pair), *(["--device", gpu] if gpu else []))
    if done.returncode or not (line := re.search(r"^-c \d+ -ngl .*", done.stdout, re.MULTILINE)):
        return everything
    words = shlex.split(line[0])
    fitted = dict(zip(words[::2], words[1::2], strict=True))
    pairs = (one.rpartition("=") for one in fitted.get("-ot", "").split(",") if one)
    return Placement(
        everything.devices,
        everything.layers if int(fitted["-ngl"]) < 0 else int(fitted["-ngl"]),
        [float(share) for share in fitted.get("-ts", "").split(",") if share],
        [(pattern, buffer) for pattern, _, buffer in pairs],
    )


def margin_in_mib(job: Job, step: int) -> int:
    """The memory that llama.cpp must leave free on a GPU."""
    own = _TORCH_CONTEXT + _softmax_bytes(job, step) + reference_head_bytes(job)
    return (MARGIN + own * torch.cuda.is_available()) // 2**20


def placement_in(log: str) -> str | None:
    """The placement that llama.cpp's log reports, as in "20 of 33 layers on CUDA0"."""
    if not (found := re.findall(r"offloaded (\d+)/(\d+) layers to GPU", log)):
        return None
    buffers = dict.fromkeys(re.findall(r"(\w+) model buffer size", log))
    gpus = [name for name in buffers if not re.search("CPU|Host|AMX", name)] or ["a GPU"]
    on_cpu = set(re.findall(r"tensor blk\.(\d+)\.\S+_(?:ch)?exps.* overridden to (?:CPU|\w+_Host)", log))
    experts = f", with the experts of {len(on_cpu)} on the CPU" if on_cpu else ""
    return f"{found[-1][0]} of {found[-1][1]} layers on {' and '.join(gpus)}{experts}"


def device_for_losses(job: Job, step: int, own_head: int = 0) -> tuple[str, bool]:
    """The GPU if llama.cpp has left room there, and else the CPU; and whether the reference's head fits there too."""
    if not uses_gpu(job.options) or not torch.cuda.is_available():
        return "cpu", True
    device = str(job.device) if single_gpu(job.device) else "cuda"
    room = usable_bytes(device) - _softmax_bytes(job, step) - own_head
    return (device, room >= reference_head_bytes(job)) if room >= 0 else ("cpu", True)


def _softmax_bytes(job: Job, step: int) -> int:
    return _SOFTMAX_COPIES * 4 * step * job.vocab_size
