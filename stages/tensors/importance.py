"""How much each row and each column of a model's matrices matters, from one backward pass over calibration samples."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.messages import UserError
from stages.models.context import text_setting
from stages.models.model import Model
from stages.scoring.scorer import Workload
from stages.scoring.session import Job
from stages.tensors.backward import BackwardSession
from stages.tensors.products import Product, Stacks
from stages.tensors.statistics import ARRAYS, SETTINGS, Importance, Statistics
from stages.util.executor import Arrays, Executor


class ImportanceSession(BackwardSession):
    def totals(self, windows: np.ndarray) -> Arrays:
        sums = Sums(Stacks(self.model).sizes)
        self.backward(windows, sums.add)
        arrays = {f"{path}/{name}": one.cpu().numpy() for path in sums.of for name, one in sums.of[path].items()}
        for path, facts in sums.facts.items():
            weight = self.model.get_parameter(path.replace("*", "0"))
            facts["tied_to"] = (
                None if (table := self.parameters.path_of(weight, True)) == path or "*" in path else table
            )
        config = getattr(self.model, "config", None)
        settings = {name: text_setting(config, name) for name in SETTINGS}
        return arrays | {"matrices": np.array(json.dumps([sums.facts, settings]))}


class Sums:
    """The arrays of each matrix's `Statistics`, added up on its device."""

    def __init__(self, stacks: dict[str, int]) -> None:
        self._stacks = stacks
        self.of: dict[str, dict[str, Tensor]] = {}
        self.facts: dict[str, dict[str, Any]] = {}

    def add(self, product: Product, gradient: Tensor) -> None:
        if not product.is_whole:
            return
        path, expert = Stacks.place_of(product)
        if path not in self.of:
            self._start(path, product, gradient.device)
        sums = {name: one[expert] for name, one in self.of[path].items()}
        sums["tokens"] += product.count_tokens()
        gradients = gradient.float().square()
        if product.is_lookup:
            sums["rows"].index_add_(0, product.inputs, gradients.sum(1))
            sums["columns"] += gradients.sum(0)
            return
        inputs = product.inputs.float().square()
        sums["plain"] += inputs.sum(0)
        sums["columns"] += gradients.sum(1) @ inputs
        sums["rows"] += inputs.sum(1) @ gradients

    def _start(self, path: str, product: Product, device: torch.device) -> None:
        experts, (rows, columns) = self._stacks.get(path, 1), product.weight.shape
        sizes = {"rows": rows, "columns": columns, "plain": columns}
        self.of[path] = {name: torch.zeros(experts, size, device=device).float() for name, size in sizes.items()}
        self.of[path]["tokens"] = torch.zeros(experts, dtype=torch.int64, device=device)
        self.facts[path] = {"is_stack": path in self._stacks, "is_transposed": product.is_transposed}


@dataclass(frozen=True)
class _Original:
    model: Model

    @property
    def runs_on_ray(self) -> bool:
        return self.model.runs_on_ray

    def start(self, job: Job) -> ImportanceSession:
        return ImportanceSession(self.model, job)


def measure_importance(model: Model, job: Job, executor: Executor) -> tuple[Importance, dict[str, Any]]:
    """The statistics of every matrix that the job's windows reach, and the run's facts."""
    sums: dict[str, Any] = {}
    matrices: dict[str, dict[str, Any]] = {}
    with closing(Workload(_Original(model), job, executor)) as workload:
        for _, part in workload.run(lambda session, windows: session.score(windows)):
            facts, settings = json.loads(part.pop("matrices").item())
            matrices |= facts
            sums |= {key: sums.get(key, 0) + values.astype(np.float64) for key, values in part.items()}
    if not all(np.isfinite(values).all() for values in sums.values()):
        raise UserError(f"The gradients are not finite in {workload.facts['dtype']}. Set dtype=float32.")

    def arrays_of(path: str) -> Sequence[Any]:
        return [sums[f"{path}/{name}"].astype(np.int64 if name == "tokens" else np.float32) for name in ARRAYS]

    statistics = {path: Statistics(path, *arrays_of(path), **matrices[path]) for path in sorted(matrices)}
    lengths = job.plan.scored
    samples = {"nsamples": len(lengths), "seqlen": int(lengths.max()), "tokens": int(lengths.sum())}
    return Importance(statistics, settings, samples), workload.facts
