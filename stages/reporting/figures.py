"""A stored evaluation, under the name and with the command that a report shows for it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stages.definition import Definition
from stages.files import read_json
from stages.reporting import format1
from stages.windows.plan import Plan


@dataclass(frozen=True)
class Figure:
    folder: Path
    model: str
    command: str
    recency: float | None = None  # greater for a figure that was asked for later; None for a model in memory

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return read_json(self.folder / "metrics.json")

    @cached_property
    def definition(self) -> Definition:
        if self.is_format1:
            return format1.upgraded_definition(self._manifest, self.command)
        return Definition.from_flat(self._manifest["counts"]["definition"])

    @property
    def is_format1(self) -> bool:
        return self._manifest.get("format") == 1

    @property
    def weights(self) -> str | None:
        return self.definition.model.weights

    @property
    def reference(self) -> str | None:
        return self.definition.labels.reference

    @property
    def head_only(self) -> bool:
        """Format 1 did not record this, so there a limit is taken to have cut the text."""
        return self.metrics.get("head_only", self.definition.settings.get("limit") is not None)

    @cached_property
    def plan(self) -> Plan:
        return Plan.open(self.folder / "plan.npy")

    @cached_property
    def scored_digest(self) -> str:
        """Identifies the scored tokens and their windows, whatever settings and code led to them."""
        digest = hashlib.sha256(np.stack([self.plan.start, self.plan.length, self.plan.score_from]).data)
        digest.update(self.array("targets").astype(np.uint32).data)
        return digest.hexdigest()[:8]

    def array(self, name: str) -> np.ndarray:
        return np.load(self.folder / f"{name}.npy")

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        return read_json(self.folder / "manifest.json")
