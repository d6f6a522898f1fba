"""A reference model's folder. Its final hidden states and its head give back its exact distributions.

`states.npy` has a row for each scored token. `weight.npy`, `bias.npy` and `head.json` are the head, and `facts.json`
says how the reference ran. Unless the head is a plain linear layer, the states are the logits. NumPy has no bfloat16,
so such values are stored as int16.
"""

import hashlib
import json
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from stages.messages import UserError, in_units, is_verbose, say
from stages.scoring.devices import upload
from stages.scoring.head import Head, losses
from stages.scoring.reference_file import ReferenceFile, stored_array
from stages.scoring.session import Job
from stages.util.executor import Arrays
from stages.util.files import read_json
from stages.windows.plan import Plan

_WORTH_SAYING = 10**9  # bytes
FIRST_READ = 1 << 26  # bytes
_AT_ONCE = 1024  # tokens


@dataclass(frozen=True)
class Reference:
    place: Path  # the folder, or an exported file that holds it
    facts: dict[str, Any]

    @classmethod
    def open(cls, place: Path, plan: Plan) -> Self:
        names = ("facts.json", "head.json")
        if place.is_dir():
            run, head = (read_json(place / name) for name in names)
        else:
            run, head = (json.loads(ReferenceFile(place).text(f"reference/data/{name}")) for name in names)
        if head["plan"] != _plan_digest(plan):
            raise UserError("The reference was run on other windows. Give both models the same text and settings.")
        return cls(place, run | head)

    def head(self, device: torch.device) -> Head:
        matrices = (stored_array(self.place, name) for name in ("weight.npy", "bias.npy"))
        weight, bias = (None if one is None else as_tensor(one).to(device) for one in matrices)
        return Head(self.facts["width"], weight, bias, None, *(self.facts[key] for key in ("scale", "cap", "exact")))

    def reader(self, tokens: np.ndarray) -> "StatesReader":
        states = stored_array(self.place, "states.npy")
        assert states is not None
        return StatesReader(states, tokens)


class ReferenceLosses:
    """What a reference says of the tokens, beside a model that gives only its first choices."""

    def __init__(self, job: Job) -> None:
        assert job.reference
        self._reference = Reference.open(job.reference, job.plan)
        self._head = self._reference.head(torch.device("cpu"))

    def beside(self, tokens: np.ndarray, targets: np.ndarray, choices: np.ndarray) -> Arrays:
        reader = self._reference.reader(tokens)
        pieces: list[dict[str, Tensor]] = []
        for span in (slice(first, min(first + _AT_ONCE, len(tokens))) for first in range(0, len(tokens), _AT_ONCE)):
            states, chosen = reader.take(span, torch.device("cpu")), torch.from_numpy(choices[span])
            pieces += losses(self._head, states, torch.from_numpy(targets[span]), True, choices=chosen)
        names = {"nll": "reference_nll", "correct": "reference_correct", "agree": "agree"}
        return {ours: torch.cat([piece[name] for piece in pieces]).numpy() for name, ours in names.items()}


def write_head(out: Path, plan: Plan, head: dict[str, Any], matrices: Arrays) -> None:
    out.mkdir(parents=True, exist_ok=True)
    _announce_size(int(plan.scored.sum()), head["width"], matrices, out)
    for name, matrix in matrices.items():
        np.save(out / f"{name}.npy", matrix)
    (out / "head.json").write_text(json.dumps(head | {"plan": _plan_digest(plan)}, indent=2) + "\n")


def _announce_size(tokens: int, width: int, matrices: Arrays, out: Path) -> None:
    """Say what the reference will take on disk, and refuse it now if that is not free."""
    if matrices:
        size = tokens * matrices["weight"][0].nbytes + matrices["weight"].nbytes
        message = f"The reference's hidden states and head will take {in_units(size)} on disk"
        advice = "Set `limit`, or free some space."
    else:
        size = tokens * width * 4
        message = f"The reference's logits will take up to {in_units(size)} on disk"
        advice = "Set `limit`, or take a reference that transformers loads, which needs far less."
    free = shutil.disk_usage(out).free
    if size > free:
        raise UserError(f"{message}, but only {in_units(free)} is free. {advice}")
    if size >= _WORTH_SAYING or is_verbose():
        say(f"{message}, and up to twice that until it is finished.")


def _plan_digest(plan: Plan) -> str:
    return hashlib.sha256(np.stack([plan.start, plan.length, plan.score_from, plan.prefix]).tobytes()).hexdigest()[:16]


class StatesWriter:
    """Writes states with plain writes. On a full disk, a memory map would kill the process and not raise an error."""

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

    def __init__(self, states: np.ndarray, tokens: np.ndarray) -> None:
        self._states, self._tokens = states, tokens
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
