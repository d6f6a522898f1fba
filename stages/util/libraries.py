"""Every difference between the supported versions of other libraries. The rest of the package asks for no version."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from stages.messages import UserError

_BLOCK = 1 << 20  # bytes of a download that are read at once


@cache
def library_version(name: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@cache
def _is_at_least(name: str, *wanted: int) -> bool:
    from packaging.version import Version

    return Version(str(library_version(name))).release >= wanted


def tokenizer_libraries() -> dict[str, str | None]:
    """The versions of the libraries that can build a different tokenizer from the same files."""
    return {name: library_version(name) for name in ("transformers", "tokenizers", "mistral-common")}


def has_slow_tokenizers() -> bool:
    """Whether `use_fast=False` has an effect. transformers 5 ignores it."""
    return not _is_at_least("transformers", 5)


def loads_deferred_weights() -> bool:
    """Whether `from_pretrained` takes given tensors as the weights. transformers 4 copies their values."""
    return _is_at_least("transformers", 5)


def check_torch_is_enabled() -> None:
    """Explain that torch is too old, where transformers would disable it and say that none is installed."""
    import transformers

    if not transformers.is_torch_available():
        raise UserError(
            f"transformers {library_version('transformers')} does not accept torch {library_version('torch')}. "
            f"`pip install 'transformers[torch]' torch=={library_version('torch')}` installs a version that does."
        )


def dtype_option(dtype: str) -> dict[str, Any]:
    """The argument of `from_pretrained` that sets the type of the weights."""
    import torch

    name = "dtype" if _is_at_least("transformers", 4, 56) else "torch_dtype"
    return {name: getattr(torch, dtype)}


@contextmanager
def without_hub_kernels(is_quantized: bool) -> Iterator[dict[str, Any]]:
    """Keep transformers 5 from fetching code from the hub while it loads a model. Gives `from_pretrained`'s arguments.

    A quantizer may still fetch the kernels that its format needs. Other layers that ask for one, such as RWKV's and
    those of a GGUF file, use torch's operations when they get none.
    """
    if not _is_at_least("transformers", 5):
        yield {}
        return
    from unittest.mock import patch

    refusal = patch("transformers.integrations.hub_kernels.get_kernel", side_effect=ImportError, create=True)
    with nullcontext() if is_quantized else refusal:
        yield {"use_kernels": False}


def quantizer_packages(method: str) -> str:
    """What to install for a checkpoint's `quant_method`. Most methods have a package of their own name."""
    packages = {
        "gptq": "optimum gptqmodel",
        "awq": "gptqmodel" if _is_at_least("transformers", 5) else "autoawq",
        "quanto": "optimum-quanto",
        "quark": "amd-quark",
        "fbgemm_fp8": "fbgemm-gpu",
        "mxfp4": "kernels triton",
    }
    return packages.get(method, method)


def without_autocast(device_type: str) -> AbstractContextManager[Any]:
    """Turn autocast off. Older versions of torch refuse that on some devices, where this does nothing."""
    import torch

    return torch.autocast(device_type, enabled=False) if device_type in ("cpu", "cuda") else nullcontext()


def is_cpu_autocast_enabled() -> bool:
    import torch

    return torch.is_autocast_enabled("cpu") if _is_at_least("torch", 2, 4) else torch.is_autocast_cpu_enabled()


def multimodal_loader() -> tuple[Any, Any]:
    """The automatic class for models that take images and text, and the configs that it knows."""
    import transformers

    if _is_at_least("transformers", 4, 46):
        return transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForVision2Seq, transformers.MODEL_FOR_VISION_2_SEQ_MAPPING


def check_reads_gguf(advice: str) -> None:
    if not _is_at_least("transformers", 4, 45):
        raise UserError(f"transformers {library_version('transformers')} cannot read GGUF files; 4.45 can. {advice}")


def mismatched_names(loading_info: dict[str, Any]) -> list[str]:
    """The weights whose shapes are not the config's. Some versions list names, and others names with shapes."""
    return sorted(entry if isinstance(entry, str) else entry[0] for entry in loading_info["mismatched_keys"])


def has_caches_for_steps() -> bool:
    """Whether every KV cache takes several tokens at a time past a sliding window. Some of transformers 4 do not."""
    return _is_at_least("transformers", 5)


def chat_renderer(template: str, special_tokens: dict[str, Any]) -> Callable[..., str]:
    """A function that renders one conversation as `apply_chat_template` does, with the same options."""
    if _is_at_least("transformers", 5):
        from transformers.utils.chat_template_utils import render_jinja_template

        render = partial(render_jinja_template, chat_template=template, **special_tokens)
        return lambda messages, **options: render([messages], **options)[0][0]
    from transformers import PreTrainedTokenizerBase

    tokenizer = PreTrainedTokenizerBase(chat_template=template, **special_tokens)
    if _is_at_least("transformers", 4, 40):
        return partial(tokenizer.apply_chat_template, tokenize=False)
    render = partial(tokenizer._compile_jinja_template(template).render, add_generation_prompt=False, **special_tokens)
    return lambda messages, **options: render(messages=messages, **options)  # its own method would drop the tools


def encode_batch(backend: Any, texts: list[str], add_special_tokens: bool) -> list[Any]:
    """Encode texts, without their offsets where `tokenizers` allows that (from 0.20 on), which is quicker."""
    encode = getattr(backend, "encode_batch_fast", backend.encode_batch)
    return encode(texts, add_special_tokens=add_special_tokens)


@contextmanager
def http_get(url: str, timeout: float) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """The response and its blocks, through the hub's client: `requests` before huggingface_hub 1.0, then `httpx`."""
    from huggingface_hub import get_session

    session: Any = get_session()
    if _is_at_least("huggingface_hub", 1):
        with session.stream("GET", url, timeout=timeout) as response:
            yield response, response.iter_bytes()
    else:
        with session.get(url, timeout=timeout, stream=True) as response:
            yield response, response.iter_content(_BLOCK)


def arrow_string_types() -> list[Any]:
    """Arrow's types for strings. pyarrow 16 added string views."""
    import pyarrow as pa

    return [getattr(pa, name)() for name in ("string", "large_string", "string_view") if hasattr(pa, name)]


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    """The bytes that are available, within the limit of a container or a Slurm job if there is one."""
    import psutil

    limits = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # not Linux, or no limit
        group = Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2]
        limits.append(int(Path(f"/sys/fs/cgroup{group}/memory.max").read_text()))
    return min(limits)


def free_mps_memory() -> int:
    """The bytes that Apple's GPU may still take. It shares the RAM, and torch gives its limit from 2.5 on."""
    import torch

    if not _is_at_least("torch", 2, 5):
        return available_memory()
    return min(available_memory(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
