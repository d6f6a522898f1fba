"""The file of a reference's states: a row for each scored token. NumPy has no bfloat16, so its bits are int16."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from stages.scoring.devices import upload
from stages.windows.plan import Plan

FIRST_READ = 1 << 26  # bytes


class StatesWriter:
    """This uses no memory map, because on a full disk that kills the process where a write raises an error."""

    def __init__(self, file: BinaryIO, plan: Plan) -> None:
        self._file, self._scored, self._firsts = file, plan.scored, np.cumsum(plan.scored) - plan.scored
        self._origin = 0  # where the header ends

    def write(self, windows: np.ndarray, states: np.ndarray) -> None:
        if not self._origin:
            shape = (int(self._scored.sum()), states.shape[1])
            header = {"descr": states.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(self._file, header)
            self._origin = self._file.tell()
        for window, rows in zip(windows, np.split(states, np.cumsum(self._scored[windows])[:-1]), strict=True):
            self._file.seek(self._origin + int(self._firsts[window]) * states[0].nbytes)
            self._file.write(rows.data)


class StatesReader:
    """Gives the states of `tokens`, a batch at a time, and reads the next batch's while the model runs.

    That batch is taken to be as long as the last. If it is not, its rows are at least in the system's cache.
    """

    def __init__(self, path: Path, tokens: np.ndarray) -> None:
        self._states, self._tokens = np.load(path, mmap_mode="r"), tokens
        self._thread = ThreadPoolExecutor(1)  # it ends with this object
        self._next = self._start_reading(0, FIRST_READ // self._states[0].nbytes)

    def take(self, span: slice, device: torch.device) -> Tensor:
        expected, reading = self._next
        rows = reading.result() if span == expected else self._states[self._tokens[span]]
        self._next = self._start_reading(span.stop, len(rows))
        return upload(as_tensor(rows), device)

    def _start_reading(self, first: int, count: int) -> tuple[slice, Future[np.ndarray]]:
        span = slice(first, min(first + count, len(self._tokens)))
        return span, self._thread.submit(self._states.__getitem__, self._tokens[span])


def as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor
