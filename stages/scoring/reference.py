"""A reference model, run once: its final hidden states and its head give back its exact distributions.

The folder has `states.npy`, a row for each scored token, `weight.npy` and `bias.npy` where the head has them, and
`head.json`. Unless the head is a plain linear layer, the states are the logits.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from stages.background import in_background
from stages.executor import Arrays, Executor
from stages.messages import UserError, in_units, say
from stages.ragged import Ragged
from stages.scoring.engine import Job, Session
from stages.scoring.head import Head
from stages.scoring.states import StatesReader, StatesWriter, as_array, as_tensor
from stages.scoring.workload import Workload, check_finite
from stages.windows.plan import Plan

LOGITS_PER_PART = 2**26


@dataclass(frozen=True)
class Reference:
    folder: Path
    facts: dict[str, Any]

    @classmethod
    def open(cls, folder: Path, plan: Plan) -> Self:
        facts = json.loads((folder / "head.json").read_text())
        if facts["plan"] != _plan_digest(plan):
            raise UserError("The reference was run on other windows. Give both models the same text and settings.")
        return cls(folder, facts)

    def head(self, device: torch.device) -> Head:
        weight, bias = self._matrix("weight.npy", device), self._matrix("bias.npy", device)
        return Head(self.facts["width"], weight, bias, None, *(self.facts[key] for key in ("scale", "cap", "exact")))

    def reader(self, tokens: np.ndarray) -> StatesReader:
        return StatesReader(self.folder / "states.npy", tokens)

    def _matrix(self, name: str, device: torch.device) -> Tensor | None:
        if not (self.folder / name).exists():
            return None
        return as_tensor(np.load(self.folder / name, mmap_mode="c")).to(device)


def write_reference(
    model: Any,
    ids: Ragged,
    plan: Plan,
    out: Path,
    *,
    seqlen: int,
    vocab_size: int,
    batch_size: int | None = None,
    logits: str = "float32",
    executor: Executor = Executor(),  # noqa: B008 (frozen)
) -> dict[str, Any]:
    """Write the folder that `score(reference=...)` reads, and return the run's facts."""
    workload = Workload(model, Job(ids, plan, seqlen, vocab_size, batch_size, logits))
    matrices = workload.once(_export_head, executor)
    head = json.loads(matrices.pop("head").item())
    out.mkdir(parents=True, exist_ok=True)
    _announce_size(int(plan.scored.sum()), head["width"], matrices, out)
    for name, matrix in matrices.items():
        np.save(out / f"{name}.npy", matrix)
    if not matrices:
        workload.part_tokens = min(workload.part_tokens, LOGITS_PER_PART // head["width"])

    parts = workload.run(partial(_states, plan, not matrices), executor, "Running the reference")
    with (out / "states.npy").open("wb") as file, in_background() as start:
        writer = StatesWriter(file, plan)
        for windows, part in parts:
            start(writer.write, windows, part["states"])
    facts = head | {key: workload.facts[key] for key in ("dtype", "logits", "notes")} | {"plan": _plan_digest(plan)}
    (out / "head.json").write_text(json.dumps(facts, indent=2) + "\n")
    return workload.facts


def _export_head(session: Session) -> Arrays:
    head = session.head if session.head.weight is not None else Head(session.head.width)
    matrices = {name: as_array(m) for name, m in (("weight", head.weight), ("bias", head.bias)) if m is not None}
    facts = {"width": head.width, "scale": head.scale, "cap": head.cap, "exact": head.exact}
    return matrices | {"head": np.array(json.dumps(facts))}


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
    say(f"{message}, and up to twice that until it is finished.")


def _states(plan: Plan, as_logits: bool, session: Session, windows: np.ndarray) -> Arrays:
    def reduce(states: Tensor, targets: Tensor, _: slice) -> Iterator[dict[str, Tensor]]:
        states = session.head.logits(states) if as_logits else states
        yield {"states": states, "finite": states.amax(1).isfinite()}  # a logit may be minus infinity

    result = session.run(plan[windows], reduce)
    check_finite(result["finite"].numpy(), plan, windows, "The reference's output", session.facts.dtype)
    return {"states": as_array(result["states"])}


def _plan_digest(plan: Plan) -> str:
    return hashlib.sha256(np.stack([plan.start, plan.length, plan.score_from, plan.prefix]).tobytes()).hexdigest()[:16]
