"""A stored evaluation, under the name and with the command that a report shows for it."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from stages.definition import Definition
from stages.files import read_json
from stages.reporting import format1
from stages.reporting.formatting import is_on
from stages.run_options import RESOLVED_OPTIONS, of_reference
from stages.scoring.metrics import with_size_label
from stages.windows.plan import Plan

# The same weights, run in another way, get a row of their own.
VARIANTS = ("tokenizer", "bos_id", *RESOLVED_OPTIONS)
REFERENCE_VARIANTS = tuple(of_reference(dict.fromkeys(RESOLVED_OPTIONS)))
_DIGESTS = {"weights": "nll", "reference_weights": "reference_nll"}  # and the losses that those weights gave


@dataclass(frozen=True)
class Figure:
    folder: Path
    model: str
    command: str
    recency: float | None = None  # greater for a figure that was asked for later; None for a model in memory
    tags: dict[str, Any] = field(default_factory=dict, compare=False)
    size_bytes: int | None = None  # a label, which takes the place of the weights' own size
    is_named: bool = False  # by the user, so that the name is its row whatever its weights are
    superseded: bool = False
    place: int | None = None  # in the order that the caller gave
    new_digests: dict[str, str] = field(default_factory=dict, compare=False)  # of weights that it knew by older ones

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return with_size_label(read_json(self.folder / "metrics.json"), self.size_bytes)

    @cached_property
    def breakdown(self) -> dict[str, Any]:
        """The metrics of each of the `domains`, and their `domain_mean`. Both are empty if there are none."""
        path = self.folder / "domains.json"
        return read_json(path) if path.exists() else {"domains": {}, "domain_mean": {}}

    def to_dict(self) -> dict[str, Any]:
        """Flat: the name, the tags, the settings and the metrics."""
        flat: dict[str, Any] = {"name": self.model} | {f"tags.{name}": value for name, value in self.tags.items()}
        for key, value in self.definition.flat().items():
            # Two of a protocol's keys are also the names of metrics.
            name = f"protocol.{key}" if key in ("windows", "accuracy") else key
            flat[name] = json.dumps(value) if isinstance(value, list | dict) else value
        flat |= self.metrics
        sections = {f"domains.{name}": metrics for name, metrics in self.breakdown["domains"].items()}
        for section, metrics in (sections | {"domain_mean": self.breakdown["domain_mean"]}).items():
            flat |= {f"{section}.{name}": value for name, value in metrics.items()}
        return flat | {"superseded": self.superseded, "command": self.command}

    @property
    def identity(self) -> str | None:
        """Figures with one name and one identity share a row."""
        return "named" if self.is_named and not self.superseded else self.weights

    @property
    def members(self) -> tuple["Figure", ...]:
        """The results that it stands for."""
        return (self,)

    @cached_property
    def definition(self) -> Definition:
        if self.is_format1:
            definition = format1.upgraded_definition(self._manifest, self.command)
        else:
            definition = Definition.from_flat(self._manifest["counts"]["definition"])
        run = definition.model.run
        if run["logits"] is None:  # a release without that key took the logits as the model rounded them
            run["logits"] = "float32" if run["dtype"] == "float32" else "model"
        digests = {key: getattr(definition.model, key) for key in _DIGESTS}
        digests = {key: self.new_digests.get(digest, digest) for key, digest in digests.items()}
        return replace(definition, model=replace(definition.model, **digests))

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


def with_new_digests(figures: list[Figure]) -> list[Figure]:
    """The first scorer's results know a folder by another hash. Where it was scored again, its losses link the two."""
    old = {figure for figure in figures if figure.definition.model.scorer in (None, "1")}
    if not old:
        return figures
    rescored, digests = defaultdict(list), {}
    for figure in (figure for figure in figures if figure not in old):
        rescored[figure.model, figure.scored_digest].append(figure)
    for before in (figure for figure in reversed(figures) if figure in old):
        for after, (key, losses) in product(rescored[before.model, before.scored_digest], _DIGESTS.items()):
            known_as, now = getattr(before.definition.model, key), getattr(after.definition.model, key)
            if known_as and now and np.allclose(before.array(losses), after.array(losses), rtol=0, atol=1e-4):
                digests[known_as] = now
    return [replace(figure, new_digests=digests) if figure in old else figure for figure in figures]


def with_superseded_marked(figures: list[Figure]) -> list[Figure]:
    """Of the results for one name and definition, the newest stands.

    The newest weights may stand once for each way of running them, and once beside each reference.
    """
    newest: dict[tuple[str, str], Figure] = {}
    ways, superseded = set(), set()
    for figure in sorted(figures, key=lambda figure: -(figure.recency or 0)):
        if figure.recency is None:
            continue
        facts, slot = figure.definition.model, (figure.model, settings_key(figure))
        way = (*slot, facts.reference_weights, *filter(_is_set, facts.flat().items()))
        if newest.setdefault(slot, figure).weights != figure.weights or way in ways:
            superseded.add(figure)
        ways.add(way)
    return [replace(figure, superseded=True) if figure in superseded else figure for figure in figures]


def _is_set(fact: tuple[str, Any]) -> bool:
    """An option that is off equals one that an earlier release did not record."""
    return fact[0] in VARIANTS + REFERENCE_VARIANTS and is_on(fact[1])


def settings_key(figure: Figure) -> str:
    """Figures that may be compared have the same."""
    # A setting that is off is left out, so that adding a key to the schema does not part old figures from new.
    settings = {key: value for key, value in figure.definition.settings.items() if is_on(value)}
    settings["canonical"] = figure.definition.settings["canonical"]
    if figure.is_format1:  # there, the protocol's name stood for its settings
        settings["protocol"] = figure.definition.labels.protocol
    return json.dumps(settings, sort_keys=True)
