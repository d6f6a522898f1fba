"""What `perplexity` returns."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from stages.files import read_json
from stages.reporting.formatting import describe


class Result:
    """Each entry of `metrics` is also an attribute: `result.perplexity`, `result.kl_divergence`, and so on."""

    def __init__(self, folder: Path, model: str, command: str, keep: object = None, name: str | None = None) -> None:
        """`keep` is the temporary folder of a result that is not cached, which then lasts as long as the result."""
        self.metrics: dict[str, Any] = read_json(folder / "metrics.json")
        self.settings: dict[str, Any] = read_json(folder / "manifest.json")["counts"]["definition"]
        self.folder, self.model, self.command = folder, model, command
        self.name = model if name is None else name  # in a report; a hub model's includes any revision
        self._keep = keep
        # Of two folders' results under one name the newer keeps it. Models in memory are numbered instead.
        self.recency = time.time() if keep is None else None

    def __getattr__(self, name: str) -> Any:
        metrics = vars(self).get("metrics", {})
        if name not in metrics:
            raise AttributeError(f"This result has no {name}, only {', '.join(metrics)}.")
        return metrics[name]

    def __repr__(self) -> str:
        shown = self.settings | {"head_only": self.metrics.get("head_only")}
        return f"<Result perplexity: {self.perplexity}, model: {self.model}, {describe(shown)}>"

    @property
    def nll(self) -> np.ndarray:
        """The loss of each scored token, in nats."""
        return np.load(self.folder / "nll.npy")
