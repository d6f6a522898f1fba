"""What `perplexity` and `results` return."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stages import stored
from stages.files import TemporaryFolder, read_json
from stages.messages import UserError
from stages.reporting.figures import Figure
from stages.reporting.formatting import describe
from stages.store.dvc_cache import open_stores
from stages.store.home import Home


class Result:
    """Each entry of `metrics` is also an attribute: `result.perplexity`, `result.kl_divergence`, and so on."""

    def __init__(self, folder: Path, model: str, command: str, keep: object = None, name: str | None = None) -> None:
        """`keep` is the temporary folder of a result that is not cached, which then lasts as long as the result."""
        figure = Figure(folder, model, command)
        self.metrics: dict[str, Any] = figure.metrics
        self.settings: dict[str, Any] = read_json(folder / "manifest.json")["counts"]["definition"]
        self.domains: dict[str, dict[str, Any]] = figure.breakdown["domains"]
        self.domain_mean: dict[str, Any] = figure.breakdown["domain_mean"]
        self.folder, self.model, self.command = folder, model, command
        self.name = model if name is None else name  # in a report; a hub model's includes any revision
        self.tags: dict[str, Any] = {}
        self.superseded = False
        self._keep, self._is_named = keep, False
        # Of two folders' results under one name the newer keeps it. Unnamed models in memory are numbered instead.
        self.recency = time.time() if keep is None else None

    @classmethod
    def of(cls, figure: Figure, model: str | None = None, keep: object = None) -> "Result":
        result = cls(figure.folder, model or figure.model, figure.command, keep, figure.model)
        result.metrics, result.tags, result.superseded = figure.metrics, dict(figure.tags), figure.superseded
        result._is_named = figure.is_named
        if figure.recency is not None:
            result.recency = figure.recency
        return result

    def __getattr__(self, name: str) -> Any:
        metrics = vars(self).get("metrics", {})
        if name not in metrics:
            raise AttributeError(f"This result has no {name}, only {', '.join(metrics)}.")
        return metrics[name]

    def __repr__(self) -> str:
        shown = self.settings | {"head_only": self.metrics.get("head_only")}
        return f"<Result perplexity: {self.perplexity}, model: {self.name}, {describe(shown)}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the folder's files, so it is whole in any process and on any machine."""
        files = {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}
        return vars(self) | {"_keep": self._keep is not None, "_files": files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier_release = {"tags": {}, "domains": {}, "domain_mean": {}, "superseded": False, "_is_named": False}
        vars(self).update(earlier_release | state, _keep=None)
        files = vars(self).pop("_files", {})
        if files and (state["_keep"] or not (self.folder / "manifest.json").exists()):
            self._keep = TemporaryFolder()
            self.folder = self._keep.path
            for name, content in files.items():
                (self.folder / name).write_bytes(content)

    @property
    def nll(self) -> np.ndarray:
        """The loss of each scored token, in nats."""
        return np.load(self.folder / "nll.npy")

    @property
    def in_memory(self) -> bool:
        """Whether its weights were in memory, so that no command can repeat it."""
        return bool(self.settings.get("in_memory"))

    def to_dict(self) -> dict[str, Any]:
        """Flat: the name, `tags.*`, the settings and the metrics."""
        return self.as_figure().to_dict()

    def remove(self) -> None:
        """Remove it from the home's results and reports."""
        if self._keep is not None:
            raise UserError("This result is not kept in a home, so there is nothing to remove.")
        stored.remove(open_stores(Home.find()), [(self.name, self.folder)])

    def as_figure(self) -> Figure:
        figure = Figure(self.folder, self.name, self.command, self.recency, self.tags, self.metrics.get("size_bytes"))
        return replace(figure, is_named=self._is_named, superseded=self.superseded)
