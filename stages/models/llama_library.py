"""The installed llama-cpp-python: importing it, reading its log, and telling its build from every other."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.models.model import LOADING, hash_weights
from stages.scoring.run_options import ResolvedOptions, RunOptions
from stages.util.external import Pins
from stages.util.files import digest_of


def resolve(asked: RunOptions, device: str | None, pins: Pins) -> ResolvedOptions:
    """Resolve the options of the `llama_cpp` engine.

    Flash attention changes scores, and is on as in llama-perplexity.
    """
    with llama_cpp() as (llama, _):
        name, libraries = build_name(llama, device), _libraries(llama)
    pins.watch(path.parent for path in libraries)
    build = f"{name}.{digest_of(list(hash_weights(libraries, pins).values()))[:8]}"
    return ResolvedOptions(
        engine="llama_cpp", engine_build=build, logits=asked.logits, kv_cache=asked.kv_cache, flash_attention=True
    )


def build_name(llama: Any, device: str | None) -> str:
    """Name the build by its version and its backend.

    The backend matters: BLAS does not round activations, and others do.
    """
    has_blas = any("ggml-blas" in path.name for path in _libraries(llama))
    return f"{llama.__version__}+{'gpu' if uses_gpu(llama, device) else 'blas' if has_blas else 'cpu'}"


def uses_gpu(llama: Any, device: str | None) -> bool:
    if device == "cpu":
        return False
    can_offload = bool(llama.llama_supports_gpu_offload())
    if device not in (None, "auto") and not (can_offload and re.fullmatch(r"mps|cuda(:\d+)?", str(device))):
        raise UserError(
            f"This build of llama-cpp-python cannot use device={device}. Leave it unset, or install a build "
            "for your GPU."
        )
    return can_offload


def _libraries(llama: Any) -> list[Path]:
    """The shared libraries of llama.cpp and ggml. Each may have several names, which are links or copies."""
    folder = Path(llama.llama_cpp._lib._name).parent
    names = re.compile(r"(lib)?(llama|ggml[\w-]*)\.(so|dylib|dll)")
    return sorted(path for path in folder.iterdir() if names.fullmatch(path.name))


@contextmanager
def llama_cpp() -> Iterator[tuple[Any, io.StringIO]]:
    """The library, and its log while the block runs. Afterwards it is quiet, as after `Llama(verbose=False)`."""
    logger = logging.getLogger("llama-cpp-python")
    with LOADING, redirect_stderr(io.StringIO()) as log:
        try:
            import llama_cpp
        except (ImportError, OSError, RuntimeError) as error:
            raise UserError(
                f"engine=llama_cpp needs llama-cpp-python ({error}). Install lmstages with its `gguf` extra, or set "
                "engine=llama_server or engine=transformers, which need no compiler."
            ) from None
        logger.setLevel(logging.DEBUG)
        try:
            llama_cpp.llama_backend_init()
            yield llama_cpp, log
        finally:
            logger.setLevel(logging.ERROR)


def cause_in(log: io.StringIO) -> str:
    lines = log.getvalue().splitlines()
    return next((line for line in lines if re.search("error|failed|does not divide", line)), "it gave no reason")
