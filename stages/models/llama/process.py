"""Starts llama.cpp in processes of its own, so that a crash there is an error here."""

import mmap
import os
import pickle
import re
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from stages.messages import UserError
from stages.models.llama import library

_SHOWN_LINES = 6


class UnknownBuild(UserError):
    """A build of llama.cpp whose library cannot be driven."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"lmstages cannot drive the build of llama.cpp at {path}: {cause}\n"
            "Install another build, name its folder in LMSTAGES_LLAMA_CPP, or set engine=llama_server."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return UserError, self.args


def environment() -> dict[str, str]:
    """The environment without llama.cpp's variables and its user's config.ini, which are in no cache key."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "LMSTAGES_"))}
    return kept | {"XDG_CONFIG_HOME": str(Path(__file__).parent)}  # a folder that holds no config


def output_of(program: Path, *words: Any) -> subprocess.CompletedProcess[str]:
    command = list(map(str, [program, *words]))
    options: dict[str, Any] = {"capture_output": True, "stdin": subprocess.DEVNULL, "errors": "replace"}
    return subprocess.run(command, env=environment(), check=False, **options)


class Log:
    """What a process prints."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with this object)
        weakref.finalize(self, self.file.close)
        self._start = 0

    def forget(self) -> None:
        self._start = os.fstat(self.file.fileno()).st_size

    @property
    def text(self) -> str:
        descriptor = self.file.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, self._start).decode(errors="replace")

    @property
    def errors(self) -> list[str]:
        return [line for line in self.text.splitlines() if re.search(r"^\S+ E |error|failed|ASSERT|not divide", line)]

    @property
    def cause(self) -> str:
        return "\n".join(self.errors[:_SHOWN_LINES] or self.text.strip().splitlines()[-_SHOWN_LINES:])


class LibraryProcess:
    """The library at `path`, in a process that ends with this object or with this process."""

    def __init__(self, path: Path, backend_folders: list[Path]) -> None:
        self.path, self.log, self._shared = path, Log(), _shared_file()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", library.__file__, str(self._shared.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log.file,
            pass_fds=[self._shared.fileno()],
            env=environment(),
            cwd=path.parent,  # llama.cpp would also load any backend that lies in the working directory
        )
        self.stop = weakref.finalize(self, _stop, self._process, self._shared)
        self.devices: list[str] = self.call("open", str(path), list(map(str, backend_folders)))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `library.Library`."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()
            error, result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            ending = f"it ended with {f'signal {-status}' if status < 0 else f'status {status}'}"
            error = f"{ending}. Its log says:\n{self.log.cause}"
            if method != "open":
                raise UserError(f"llama.cpp crashed: {error}") from None
        if error:
            self.stop()
            raise UnknownBuild(self.path, error)
        return result

    def share(self, floats: int) -> np.ndarray:
        """The memory into which the next context writes its outputs."""
        self._shared.truncate(max(4 * floats, os.fstat(self._shared.fileno()).st_size))
        return np.frombuffer(mmap.mmap(self._shared.fileno(), 0), np.float32)


def _shared_file() -> IO[bytes]:
    """A file that is never written to a disk, where the system has such files."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("logits"), "r+b")
    return tempfile.TemporaryFile()


def _stop(process: subprocess.Popen, shared: IO[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), process, shared:
        pass
