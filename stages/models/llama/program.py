"""Runs the user's own llama-server on loopback."""

import secrets
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.models.engines import SERVER
from stages.models.http_client import Client, ServerError
from stages.models.llama.build import single_gpu, uses_gpu
from stages.models.llama.process import Log, environment
from stages.scoring.run_options import cache_types
from stages.scoring.session import Job
from stages.util.gguf_file import Gguf

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")  # newer builds read it, and no flag stops them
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


class Server:
    """A llama-server with one file loaded, for prompts of up to `tokens`. It ends with this object or this process.

    `margin` is the MiB that it must leave free on a GPU.
    """

    def __init__(self, program: Path, file: Gguf, job: Job, tokens: int, threads: int, margin: int) -> None:
        if SYSTEM_CONFIG.exists():
            raise UserError(
                f"{SERVER} may read {SYSTEM_CONFIG}, whose settings would change scores and are in no cache key. "
                "Move that file away, or set engine=llama_cpp, which never reads it."
            )
        self.tokens, self._path, key = tokens, file.paths[0], secrets.token_hex(16)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        keys, values = cache_types(str(job.options.kv_cache))
        flags = {"-m": self._path, "--host": "127.0.0.1", "--port": port, "--pooling": "none", "-np": 1, "-t": threads}
        flags |= dict.fromkeys(("-c", "-b", "-ub"), tokens) | {"-ctk": keys, "-ctv": values}
        if uses_gpu(job.options):
            placed = {"--device": single_gpu(job.device), "-ngl": job.gpu_layers, "--n-cpu-moe": job.cpu_moe}
            flags |= {flag: value for flag, value in placed.items() if value is not None}
        else:
            flags |= {"-ngl": 0, "--device": "none"}
        # A build refuses a flag that it does not know, but not a variable.
        variables = {"LLAMA_API_KEY": key, "LLAMA_ARG_FLASH_ATTN": "1", "LLAMA_ARG_CACHE_RAM": "0"}
        variables["LLAMA_ARG_FIT_TARGET"] = str(margin)
        words = [program, "--embeddings", *(word for pair in flags.items() for word in pair)]
        self._client = Client(f"http://127.0.0.1:{port}", key, timeout=None)
        for is_last in [False] * _RESTARTS + [True]:
            self._start(words, variables)
            try:
                self._wait_until_loaded()
                return
            except BaseException as error:
                has_lost_its_error = isinstance(error, UserError) and self._keeper.poll() == 1 and not self.log.errors
                self.stop()
                if is_last or not has_lost_its_error:
                    raise

    def _start(self, words: list[Any], variables: dict[str, str]) -> None:
        self.log = Log()
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _KEEPER, *map(str, words)],
            env=environment() | variables,
            stdin=subprocess.PIPE,
            stdout=self.log.file,
            stderr=subprocess.STDOUT,
        )
        # A forked child may hold the pipe too, so closing it would not be enough.
        self.stop = weakref.finalize(self, self._keeper.communicate, b"stop")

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

    def _failure(self, cause: str) -> UserError:
        return UserError(f"{SERVER} failed on {self._path}: {cause}. Its log says:\n{self.log.cause}")
