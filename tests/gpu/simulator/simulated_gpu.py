"""Gives a CPU-only torch the devices cuda:0, cuda:1 and mps. `simulated_gpu.cpp` has their tensors and kernels.

It counts memory and waits. It has no CUDA numerics and no Triton, and it suits only the torch of constraints.txt.
These variables are read on every use, so a test can set them for its own process and for those that it starts:

SIMULATED_GPU_MEMORY      the bytes of each device, as in 1000000,2000000
SIMULATED_GPU_CAPABILITY  CUDA's compute capability, as in 7.5
CUDA_VISIBLE_DEVICES      only the number of its entries counts. With none, the machine is a Mac
"""

import ctypes
import hashlib
import os
import subprocess
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_suffix(".cpp")
_HELD_BY_OTHERS = 2**31  # bytes of each card; transformers fails on a card of less than 1.2 GiB in all


def _built():
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{torch.__version__} {torch.__file__}".encode()).hexdigest()
    library, root = SOURCE.parent / "__pycache__" / f"{digest[:16]}.so", torch.__path__[0]
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            links = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
            words = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", SOURCE, f"-I{root}/include", *links]
            subprocess.run([*words, "-o", library.with_suffix(".new")], check=True)
            library.with_suffix(".new").rename(library)
    return library


_native = ctypes.PyDLL(str(_built()))
_native.capacity.restype = ctypes.c_int64
_used, _peak = ((ctypes.c_int64 * 2).in_dll(_native, name) for name in ("used", "peak"))
waits = ctypes.c_int64.in_dll(_native, "waits")  # how often the host has waited for a device
_registrations = []  # torch undoes a registration when its library is collected


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _native.get_device() if index is None else index


class Stream:
    def __init__(self, device=None):
        self.index = _index(device)

    def wait_stream(self, other):
        pass

    def synchronize(self):
        _native.wait_for(self.index)


@contextmanager
def _on_device(device):
    before = _index()
    _native.set_device(_index(device))
    try:
        yield
    finally:
        _native.set_device(before)


def _device_count():
    return min(2, len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")))))


def _capability(device=None):
    return tuple(map(int, os.environ.get("SIMULATED_GPU_CAPABILITY", "9.0").split(".")))


def _properties(device=None):
    (major, minor), memory = _capability(), _native.capacity(_index(device))
    return SimpleNamespace(
        name="Simulated", major=major, minor=minor, total_memory=memory, memory_clock_rate=0, memory_bus_width=5120
    )


def _free_and_total(device=None):
    capacity = _native.capacity(_index(device))
    return capacity - _used[_index(device)], capacity + _HELD_BY_OTHERS


def _reset_peak(device=None):
    _peak[_index(device)] = _used[_index(device)]


def _nothing(*_, **__):
    return None


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if attn_mask is not None and not attn_mask.is_floating_point():
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def install():
    import torch._dynamo  # it lists torch.cuda's own functions as it is imported

    _native.install()
    vars(torch.cuda).update(
        _lazy_init=_nothing,
        is_available=lambda: _device_count() > 0,
        is_initialized=lambda: _device_count() > 0,
        device_count=_device_count,
        current_device=_index,
        set_device=lambda device: _native.set_device(_index(device)),
        device=_on_device,
        device_of=lambda tensor: _on_device(tensor.device),
        Stream=Stream,
        current_stream=Stream,
        stream=nullcontext,
        synchronize=lambda device=None: Stream(device).synchronize(),
        empty_cache=_nothing,
        manual_seed_all=_nothing,
        is_current_stream_capturing=lambda: False,
        mem_get_info=_free_and_total,
        memory_allocated=lambda device=None: _used[_index(device)],
        memory_reserved=lambda device=None: _used[_index(device)],
        max_memory_allocated=lambda device=None: _peak[_index(device)],
        reset_peak_memory_stats=_reset_peak,
        get_device_capability=_capability,
        get_device_name=lambda device=None: "Simulated",
        get_device_properties=_properties,
        is_bf16_supported=lambda *_, **__: True,
    )
    vars(torch.mps).update(
        _lazy_init=_nothing,
        empty_cache=_nothing,
        recommended_max_memory=lambda: _native.capacity(0),
        current_allocated_memory=lambda: _used[0],
    )
    torch.backends.mps.is_available = lambda: _device_count() == 0
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.Tensor.record_stream = _nothing
    histc = torch.histc  # CUDA's takes integers, and the CPU's does not
    torch.histc = lambda values, *rest, **options: histc(values.float(), *rest, **options).to(values.dtype)

    _registrations.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("mm.dtype", lambda left, right, dtype: torch.mm(left.to(dtype), right.to(dtype)), "CUDA")
        # CUDA's own kernel widens the mask to int64 before it sums, and so takes nine bytes for each value.
        library.impl("count_nonzero.dim_IntList", lambda x, dim: (x != 0).long().sum(dim), "CUDA", allow_override=True)
        for key in ("MPS", "AutogradMPS"):
            library.impl("scaled_dot_product_attention", _attention, key)
