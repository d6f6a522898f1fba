"""The programs that run models: which are installed, and how a result's engine is described."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.scoring.run_options import RunOptions
from stages.util.libraries import library_version

SERVER = "llama-server"
_PROGRAMS = (SERVER, "llama-perplexity", "llama-quantize", "llama-cli")
_LIBRARY_NAMES = ("libllama.so", "libllama.dylib", "libllama.so.[0-9]")
_VARIABLES = ("LMSTAGES_LLAMA_CPP", "GGML_VK_VISIBLE_DEVICES")
_DESCRIPTIONS = {
    "llama_cpp": "ran on llama.cpp (build {build})",
    "llama_server": "ran on llama.cpp (llama-server {build})",
    "mlx": "ran in MLX in {dtype} (mlx-lm {build})",
    "transformers": "ran in torch in {dtype}, unpacked from GGUF",
}


def default_engine() -> str:
    """The engine that runs a GGUF file unless the user chooses one."""
    return "llama_cpp" if llama_library() else "llama_server" if llama_server() else "transformers"


def llama_library() -> Path | None:
    """libllama: the one in LMSTAGES_LLAMA_CPP, else that of the programs on the PATH, else llama-cpp-python's."""
    found = _find_library()
    if found is None and (named := os.environ.get("LMSTAGES_LLAMA_CPP")):
        raise UserError(f"LMSTAGES_LLAMA_CPP is {named}, which holds no libllama. Name the folder of that library.")
    return found


def llama_server() -> Path | None:
    return Path(path).resolve() if (path := shutil.which(SERVER)) else None


def llama_quantize() -> Path | None:
    """The program of the build in LMSTAGES_LLAMA_CPP, else that on the PATH."""
    library = _find_library() if os.environ.get("LMSTAGES_LLAMA_CPP") else None
    beside = os.pathsep.join(map(str, [library.parent, library.parent.with_name("bin")])) if library else None
    path = shutil.which("llama-quantize", path=beside) or shutil.which("llama-quantize")
    return Path(path).resolve() if path else None


def _find_library() -> Path | None:
    if named := os.environ.get("LMSTAGES_LLAMA_CPP"):
        folders = [Path(named).expanduser().absolute() / name for name in ("", "lib", "bin", "build/bin")]
    else:
        program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
        beside = [Path(program).resolve().parent] if program else []
        folders = [*beside, *(one.with_name(name) for one in beside for name in ("lib", "lib64"))]
        if (package := find_spec("llama_cpp")) and package.origin:
            folders.append(Path(package.origin).with_name("lib"))
    return next((path for folder in folders for name in _LIBRARY_NAMES for path in folder.glob(name)), None)


def installed_engines() -> list[Any]:
    """What decides which engine and which build would run a model on this machine. It imports none of them."""
    places = [_find_library(), shutil.which(SERVER), llama_quantize(), *map(os.environ.get, _VARIABLES)]
    return [*map(str, places), *map(library_version, ("torch", "mlx", "mlx-lm"))]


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
    if options["ubatch"] == RunOptions.ubatch:
        del options["ubatch"]
    others = [f"{key}={str(value).lower()}" for key, value in options.items() if value]
    return text + (f" with {' and '.join(others)}" if others else "")
