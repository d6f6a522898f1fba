"""The programs that run models: which are installed, and how a result's engine is described."""

import os
import shutil
from importlib.util import find_spec
from typing import Any

from stages.util.libraries import library_version

_DESCRIPTIONS = {
    "llama_cpp": "ran on llama.cpp (llama-cpp-python {build})",
    "llama_server": "ran on llama.cpp (llama-server {build})",
    "mlx": "ran in MLX in {dtype} (mlx-lm {build})",
    "transformers": "ran in torch in {dtype}, unpacked from GGUF",
}


def default_engine() -> str:
    """The engine that runs a GGUF file unless the user chooses one."""
    return "llama_cpp" if find_spec("llama_cpp") else "llama_server" if shutil.which("llama-server") else "transformers"


def installed_engines() -> list[Any]:
    """What decides which engine and which build would run a model on this machine. It imports none of them."""
    versions = map(library_version, ("torch", "mlx", "mlx-lm", "llama-cpp-python"))
    return [default_engine(), shutil.which("llama-server"), os.environ.get("LLAMA_CPP_LIB_PATH"), *versions]


def how_it_ran(options: dict[str, Any]) -> str:
    """Describe a run's resolved options, as in "ran in torch in float32"."""
    options = dict(options)
    engine, build, dtype = (options.pop(key) for key in ("engine", "engine_build", "dtype"))
    if engine == "vllm":
        return "ran on a vLLM server" + (f" ({build})" if build else "")
    if engine in _DESCRIPTIONS:
        text = _DESCRIPTIONS[engine].format(build=build or "of an unknown build", dtype=dtype)
    elif dtype is None:
        text = "ran outside torch, as a Python function"
    else:
        text = f"ran in torch in {dtype}" + (f" with {build} kernels" if build else "")
    if options.pop("logits") == "model":
        text += ", with logits as the model rounds them"
    options.pop("trust_remote_code")
    others = [f"{key}={str(value).lower()}" for key, value in options.items() if value]
    return text + (f" with {' and '.join(others)}" if others else "")
