"""The user's own llama-server: telling its build from every other, and running it on loopback."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.models.http_client import Client, ServerError
from stages.models.model import hash_weights
from stages.scoring.run_options import ResolvedOptions, RunOptions, cache_types
from stages.util.external import Pins
from stages.util.files import digest_of
from stages.util.gguf_file import Gguf

PROGRAM = "llama-server"
_LIBRARY = re.compile(r"(lib)?(llama|ggml)[\w-]*\.(so|dylib|dll)")
_DEVICE = re.compile(r"^\s+(\w+): .*MiB", re.MULTILINE)
_ERROR_LINES = 6
_RESTARTS = 3  # llama.cpp logs on another thread, so on a busy machine it may exit before it has written its error
# Runs the server until its own stdin closes, which happens however its parent ends.
_KEEPER = """
import os, subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (os.read(0, 1), server.kill()), daemon=True).start()
try:
    server.wait()
finally:
    server.kill()
    os._exit(server.wait() % 256)
"""


def resolve(asked: RunOptions, device: str | None, pins: Pins) -> ResolvedOptions:
    program = find_program()
    folders = [folder for folder in (program.parent, program.parents[1] / "lib") if folder.is_dir()]
    files = [program, *sorted(path for one in folders for path in one.iterdir() if _LIBRARY.fullmatch(path.name))]
    pins.watch(folders)
    name = pins.once((PROGRAM, device), lambda: build_name(device))
    build = f"{name}.{digest_of(list(hash_weights(files, pins).values()))[:8]}"
    return ResolvedOptions(
        engine="llama_server", engine_build=build, logits=asked.logits, kv_cache=asked.kv_cache, flash_attention=True
    )


def find_program() -> Path:
    if (path := shutil.which(PROGRAM)) is None:
        raise UserError(f"engine=llama_server needs {PROGRAM} on the PATH. Install llama.cpp, or add its folder.")
    return Path(path).resolve()


def build_name(device: str | None) -> str:
    """Name the build by its version and its backend.

    The backend matters: BLAS does not round activations, and others do.
    """
    version = re.search(r"version: (\S+) \((?:[^)]* )?(\w+)\)", _output_of("--version"))
    devices = _DEVICE.findall(_output_of("--list-devices"))
    gpus = [name.lower() for name in devices if name not in ("BLAS", "CPU")]
    if device not in (None, "auto", "cpu") and not (gpus and _device_name(str(device)).lower() in ("", *gpus)):
        raise UserError(f"This {PROGRAM} cannot use device={device}. Leave it unset, or install a build for your GPU.")
    kind = "gpu" if gpus and device != "cpu" else "blas" if "BLAS" in devices else "cpu"
    return f"{'-'.join(version.groups()) if version else 'unknown'}+{kind}"


def _device_name(device: str) -> str:
    """llama.cpp's name for one device, such as CUDA1 for cuda:1. Empty if `device` names no single one."""
    return device.replace(":", "").upper() if ":" in device else ""


def _output_of(flag: str) -> str:
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    done = subprocess.run([find_program(), flag], env=_environment(), errors="replace", check=False, **options)
    if done.returncode:
        raise UserError(f"`{PROGRAM} {flag}` failed with status {done.returncode}:\n{done.stdout.strip()[-600:]}")
    return done.stdout


def _environment() -> dict[str, str]:
    """The environment without llama.cpp's own variables, which would change scores and are in no cache key."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "LMSTAGES_"))}


class Server:
    """A llama-server with one file loaded, for prompts of up to `tokens`. It ends with this object or this process."""

    def __init__(self, file: Gguf, tokens: int, options: ResolvedOptions, device: str | None, threads: int) -> None:
        self.tokens, self._path, key = tokens, file.paths[0], secrets.token_hex(16)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        keys, values = cache_types(str(options.kv_cache))
        flags = {"-m": self._path, "--host": "127.0.0.1", "--port": port, "--pooling": "none", "-np": 1, "-t": threads}
        flags |= dict.fromkeys(("-c", "-b", "-ub"), tokens) | {"-ctk": keys, "-ctv": values}
        if "+gpu" not in str(options.engine_build):
            flags |= {"-ngl": 0, "--device": "none"}
        elif name := _device_name(device or ""):
            flags["--device"] = name
        # A build refuses a flag that it does not know, but not a variable.
        variables = {"LLAMA_API_KEY": key, "LLAMA_ARG_FLASH_ATTN": "1", "LLAMA_ARG_CACHE_RAM": "0"}
        words = [find_program(), "--embeddings", *(word for pair in flags.items() for word in pair)]
        self._client = Client(f"http://127.0.0.1:{port}", key, timeout=None)
        for is_last in [False] * _RESTARTS + [True]:
            self._start(words, variables)
            try:
                self._wait_until_loaded()
                return
            except BaseException as error:
                has_lost_its_error = isinstance(error, UserError) and self._keeper.poll() == 1 and not self._errors()
                self.stop()
                if is_last or not has_lost_its_error:
                    raise

    def _start(self, words: list[Any], variables: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _KEEPER, *map(str, words)],
            env=_environment() | variables,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self.stop = weakref.finalize(self, _stop, self._keeper, self._log)

    def ask(self, path: str, body: dict[str, Any]) -> Any:
        try:
            return self._client.ask(path, body)
        except ServerError as error:
            raise self._failure(str(error).removeprefix(self._client.url)) from None

    def _wait_until_loaded(self) -> None:
        while self._keeper.poll() is None:
            try:
                self._client.ask("/health")
                return
            except ServerError as error:
                if error.status not in (None, 503):
                    raise self._failure(str(error)) from None
            time.sleep(0.03)
        status = self._keeper.returncode  # the keeper passes on a signal as 256 less its number
        raise self._failure(f"it ended with {f'signal {256 - status}' if status > 192 else f'status {status}'}")

    def _log_lines(self) -> list[str]:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().splitlines()

    def _errors(self) -> list[str]:
        return [line for line in self._log_lines() if re.search(r"^\S+ E |error|failed|ASSERT", line)]

    def _failure(self, cause: str) -> UserError:
        shown = "\n".join(self._errors()[:_ERROR_LINES] or self._log_lines()[-_ERROR_LINES:])
        return UserError(f"{PROGRAM} failed on {self._path}: {cause}. Its log says:\n{shown}")


def _stop(keeper: subprocess.Popen, log: Any) -> None:
    keeper.communicate(b"stop")  # a forked child may hold the pipe too, so closing it would not be enough
    log.close()
