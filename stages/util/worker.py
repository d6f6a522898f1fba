"""Runs a function in a worker process, where a caller's patches, autocast and torch settings cannot reach it.

A worker starts on first use, serves later calls too, and exits with its caller. A command runs no caller's code, so it
needs a worker only to load a tokenizer without importing torch. A checkpoint's own code may patch transformers too, so
a process that has imported such code runs no further model.
"""

import atexit
import gc
import io
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from importlib.util import find_spec
from typing import Any, BinaryIO, NamedTuple

from stages.messages import DataWarning, LoadError, UserError, is_terminal, warn
from stages.util.files import PACKAGE

# Libraries read these once, when they are imported. If one changes, the next call gets a new worker.
_READ_AT_IMPORT = re.compile(r"(HF|HUGGING\w*|TRANSFORMERS|CUDA|HIP|LLAMA_CPP)_|\w+_proxy$", re.IGNORECASE)
# These make float32 products round as a narrower type does.
_LOWER_PRECISION = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")
# Only this package comes from the caller's path, which may begin with an edited copy of transformers.
_START = """
import sys
sys.path = [sys.argv[1], *filter(None, sys.path)]
import stages
del sys.path[0]
from stages.util.worker import serve
serve(sys.argv[2] == "WITH_TORCH")
"""


class Process(IntEnum):
    """The process that a piece of work needs."""

    CALLER = 0
    WITHOUT_TORCH = 1  # transformers imports torch if it can, which doubles the wait for a tokenizer
    WITH_TORCH = 2


class _Call(NamedTuple):
    work: bytes  # a pickled function and its arguments
    folder: str
    environment: dict[str, str]
    is_terminal: bool
    gpu: int | None  # the caller's current CUDA device


_is_clean = False
_workers: list["_Worker"] = []
_lock = threading.Lock()


@contextmanager
def clean_process() -> Iterator[None]:
    """Declare that this process runs no caller's code, so that models can run in it."""
    global _is_clean
    _keep_full_precision()
    before, _is_clean = _is_clean, True
    try:
        yield
    finally:
        _is_clean = before


def is_clean() -> bool:
    return _is_clean and not has_checkpoint_code()


def has_checkpoint_code() -> bool:
    """Whether transformers has imported a checkpoint's own code into this process."""
    return any(name.startswith("transformers_modules.") for name in list(sys.modules))


def process_for(*values: Any) -> Process:
    """The process that these inputs need. An input that runs a library's code states that in its `process`."""
    return max((getattr(value, "process", Process.CALLER) for value in values), default=Process.CALLER)


def run_in(process: Process, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. Its messages, warnings and errors appear here as if it had run here."""
    if process is Process.WITHOUT_TORCH:
        with suppress(LoadError, ImportError):  # some tokenizers need torch
            return _call_worker(process, function, arguments)
    if process is Process.CALLER or is_clean():
        return function(*arguments)
    return _call_worker(Process.WITH_TORCH, function, arguments)


def _idle_worker(process: Process) -> "_Worker":
    """An idle worker, which is started if there is none. The caller holds `_lock`."""
    for stale in [worker for worker in _workers if worker.is_idle and not worker.is_usable]:
        stale.stop()
    return next((one for one in _workers if one.is_idle and one.process is process), None) or _Worker(process)


def _call_worker(process: Process, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Calls from several threads at once each get a worker."""
    if _is_clean and process is Process.WITH_TORCH:
        gc.collect()  # the command's last model may still be in a reference cycle
    gpu = _share_gpu() if process is Process.WITH_TORCH else None
    call = _Call(pickle.dumps((function, arguments)), os.getcwd(), dict(os.environ), is_terminal(sys.stderr), gpu)
    with _lock:
        worker = _idle_worker(process)
        worker.is_idle = False
    try:
        outcome = worker.call(call)
    except BaseException:  # such as Ctrl-C, which must stop the work too
        worker.stop()
        raise
    worker.is_idle = True
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _share_gpu() -> int | None:
    """If the caller uses CUDA, release the memory that torch only holds in reserve, and return the current device."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    torch.cuda.empty_cache()
    return torch.cuda.current_device()


class _Worker:
    def __init__(self, process: Process) -> None:
        self.process, self.is_idle, self._variables = process, True, _variables_read_at_import()
        words = [sys.executable, "-c", _START, str(PACKAGE.parent), process.name]
        self._child: Any = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        _workers.append(self)

    @property
    def is_usable(self) -> bool:
        return self._child.poll() is None and self._variables == _variables_read_at_import()

    def call(self, call: _Call) -> Any:
        """The function's result, or the exception that it raised."""
        with suppress(BrokenPipeError):  # the worker has died, which the first read reports
            pickle.dump(call, self._child.stdin)
            self._child.stdin.flush()
        while True:
            try:
                kind, content = pickle.load(self._child.stdout)
            except EOFError:
                raise UserError(
                    f"The worker process ended with status {self._child.wait()}. Status -9 usually means that the "
                    "machine ran out of memory: lower seqlen, or set dtype=bfloat16 or device=auto."
                ) from None
            if kind == "last outcome":
                self.stop()
            if kind in ("outcome", "last outcome"):
                return content
            if kind == "warning":
                warn(content)
            else:
                sys.stderr.write(content)
                sys.stderr.flush()

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()
        self.disown()

    def disown(self) -> None:
        self._child.stdin.raw.close()
        self._child.stdout.raw.close()
        self._child.returncode = self._child.returncode or 0  # a forked child must not wait for it
        with suppress(ValueError):
            _workers.remove(self)


def _variables_read_at_import() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _READ_AT_IMPORT.match(name)}


def _keep_full_precision() -> None:
    for name in _LOWER_PRECISION:
        os.environ.pop(name, None)


@atexit.register
def stop_workers() -> None:
    for worker in list(_workers):
        worker.stop()


def _after_fork() -> None:
    """A forked child, such as a data loader's, must neither use its parent's workers nor keep them alive."""
    global _lock
    _lock = threading.Lock()
    for worker in list(_workers):
        worker.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


# The rest runs in the worker.


class _ToCaller(io.TextIOBase):
    """The worker's stdout and stderr, and the channel for its warnings and outcomes."""

    encoding = "utf-8"
    is_terminal = False

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe, self._lock = pipe, threading.RLock()

    def send(self, kind: str, content: Any) -> None:
        with self._lock:
            self._pipe.write(pickle.dumps((kind, content)))
            self._pipe.flush()

    def write(self, text: str) -> int:
        self.send("text", text)
        return len(text)

    def isatty(self) -> bool:
        return self.is_terminal

    def fileno(self) -> int:
        return 2  # progress bars ask it for the terminal's width


def serve(with_torch: bool) -> None:
    requests, caller = os.fdopen(os.dup(0), "rb"), _ToCaller(os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what C code prints must not enter the pipe
    sys.stdout = sys.stderr = caller
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what Ctrl-C stops
    _forward_data_warnings(caller)
    if not with_torch:
        hidden = ["torch", "torchvision", "trio", *([] if find_spec("mistral_common") else ["PIL"])]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's idle threads would spin on the caller's cores
    calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
    threading.Thread(target=_read_calls, args=(requests, calls), daemon=True).start()
    while True:
        call = calls.get()
        caller.is_terminal = call.is_terminal
        outcome = _outcome_of(call, with_torch)
        if with_torch:
            free_memory()
        caller.send("last outcome" if has_checkpoint_code() else "outcome", outcome)


def _read_calls(requests: BinaryIO, calls: "queue.SimpleQueue[_Call]") -> None:
    """Queue the caller's calls. Exit as soon as the caller has gone, since the caller's cache lock has gone too."""
    try:
        while True:
            calls.put(pickle.load(requests))
    finally:
        os._exit(0)


def _outcome_of(call: _Call, with_torch: bool) -> Any:
    try:
        os.chdir(call.folder)
        os.environ.clear()
        os.environ.update(call.environment | ({} if with_torch else {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}))
        _keep_full_precision()
        if call.gpu is not None:
            import torch

            with suppress(RuntimeError):  # loading explains a GPU that cannot be used
                torch.cuda.set_device(call.gpu)
        function, arguments = pickle.loads(call.work)
        return function(*arguments)
    except Exception as error:
        if isinstance(error, UserError | OSError | ImportError):
            with suppress(Exception):  # some libraries' errors cannot be unpickled
                return pickle.loads(pickle.dumps(error))  # the copy has no traceback, which would keep the model
        return RuntimeError(f"The worker process failed.\n{traceback.format_exc()}")


def _forward_data_warnings(caller: _ToCaller) -> None:
    show_here = warnings.showwarning

    def show(message: Any, category: type[Warning], *place: Any) -> None:
        if category is DataWarning:
            caller.send("warning", str(message))
        else:
            show_here(message, category, *place)

    warnings.showwarning = show  # type: ignore[assignment]
    warnings.simplefilter("always", DataWarning)


def free_memory() -> None:
    """Give back the memory of a model that is no longer used."""
    import torch

    gc.collect()  # a model with hooks is in a reference cycle
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
