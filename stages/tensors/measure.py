"""Runs the estimate and its check over a job's windows, and makes a row for each tensor."""

import json
import math
import re
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.messages import UserError
from stages.models.model import Model
from stages.scoring.metrics import ratio_interval
from stages.scoring.scorer import Workload
from stages.scoring.session import Job
from stages.tensors.estimate import EstimateSession
from stages.tensors.experts import expert_rows
from stages.tensors.weights import NO_MEANING, Stored
from stages.util.executor import Arrays, Executor

CHECKED = slice(5)  # the tensors, from the top, that are really swapped in
MAX_ALONE = 3  # one tensor that causes so many times the whole model's KL divergence is made up for by others
_ROUNDING = 1e-6  # of a KL divergence in float32


@dataclass(frozen=True)
class _Pair:
    model: Model
    reference: Model

    @property
    def runs_on_ray(self) -> bool:
        return self.model.runs_on_ray and self.reference.runs_on_ray

    def start(self, job: Job) -> EstimateSession:
        return EstimateSession(self.model, self.reference, job)


def measure(model: Model, reference: Model, job: Job, executor: Executor, checked: slice = CHECKED) -> dict[str, Any]:
    """Estimate every tensor, and swap in the `checked` ones.

    The result has `tensors`, the largest estimate first, `experts`, the `vectors` that differ too, and the measured
    `kl_divergence` of the whole model.
    """
    tokens = int(job.plan.scored.sum())
    with closing(Workload(_Pair(model, reference), job, executor)) as workload:
        stored, stacks, vectors = json.loads(workload.once(_describe, "tensors")["tensors"].item())
        windows, parts = zip(*workload.run(lambda session, windows: session.score(windows)), strict=True)
        order = np.argsort(windows := np.concatenate(windows))
        totals = np.concatenate([part["totals"] for part in parts], 1)[:, order]
        if not np.isfinite(totals).all():
            raise UserError(f"The gradients are not finite in {workload.facts['dtype']}. Set reference_dtype=float32.")
        reached, scored = np.any([part["reached"] for part in parts], 0), job.plan.scored[windows[order]]
        rows = [_row(Stored(*one), totals[row] if reached[row] else None, scored) for row, one in enumerate(stored)]
        rows.sort(key=lambda row: math.inf if row["kl"] is None else -row["kl"])

        top = [row for row in rows[checked] if row["kl"]]
        groups = [None, *([row["tensor"]] for row in top)]

        def swap(session: Any, windows: np.ndarray) -> Arrays:
            return session.swapped_kl(windows, groups)

        swapped = [part["kl"] for _, part in workload.run(swap, title="Swapping the tensors in")]
    whole, *alone = (np.sum(swapped, 0) / tokens).tolist()
    for row, kl in zip(top, alone, strict=True):
        row["kl_measured"] = kl
        if kl > MAX_ALONE * whole + _ROUNDING:
            raise UserError(
                f"{row['tensor']} alone causes a KL divergence of {kl:.2g}, and the whole model one of {whole:.2g}. "
                f"Other weights make up for its change, as after AWQ or SmoothQuant, {NO_MEANING}"
            )
    experts = expert_rows({path: np.sum([part[path] for part in parts], 0) for path in stacks})
    facts = {"kl_divergence": whole, "tokens_scored": tokens, "dtype": workload.facts["dtype"], "vectors": vectors}
    return facts | {"tensors": rows, "experts": experts}


def _describe(session: Any) -> Arrays:
    """The stored tensors, the stacks of experts, and the vectors that differ by more than rounding to 16 bits does."""
    own = dict(session.model.named_parameters(remove_duplicate=False))
    changes = session.weights.vectors.items()
    vectors = [path for path, values in changes if not values.allclose(own[path], rtol=2**-7, atol=1e-6)]
    return {"tensors": np.array(json.dumps([list(session.stored.values()), list(session.stacks.sizes), vectors]))}


def _row(stored: Stored, totals: np.ndarray | None, scored: np.ndarray) -> dict[str, Any]:
    """A tensor's row. Its estimate is None if no token reached it."""
    kl = low = high = None
    if totals is not None:
        kl = float(totals.sum() / scored.sum())
    if totals is not None and totals.size > 1:
        tokens = np.repeat(scored / totals.shape[1], totals.shape[1])
        low, high = np.maximum(ratio_interval(totals.ravel(), tokens), 0).tolist()
    before, number, after = re.split(r"(?:^|\.)(\d+)\.|$", stored.name, maxsplit=1)
    kind = re.sub(r"\.\d+|\.q?weight\w*$", "", after if number else ".".join(before.split(".")[-2:]))
    return {
        "tensor": stored.name,
        "layer": number and int(number),
        "kind": kind,
        "parameters": stored.parameters,
        "bits": 8 * stored.bytes / stored.parameters,
        "kl": kl,
        "kl_low": low,
        "kl_high": high,
        "kl_per_byte": kl and kl / stored.bytes,
        "kl_measured": None,
    }
