"""A result: one model's numbers on one text, with its labels and all that qualifies them."""

import json
import math
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Self

from stages.messages import UserError
from stages.result.definition import Definition
from stages.result.evaluation import paths_in, read_evaluation, result_id
from stages.result.old_formats import pickled_fields
from stages.result.store import Fields, ResultStore
from stages.scoring.metrics import with_size_label
from stages.store.dvc_cache import hash_of, open_stores
from stages.store.home import Home
from stages.util.files import TemporaryFolder, atomic_path, read_json
from stages.windows.plan import Plan


@dataclass(eq=False, repr=False, kw_only=True)
class Result:
    """Each entry of `metrics` is also an attribute: `result.perplexity`, `result.kl_divergence`, and so on."""

    # What was measured, which never changes.
    settings: dict[str, Any]  # its definition, flat
    measured: dict[str, Any]  # the metrics, without the size label
    domains: dict[str, dict[str, Any]] = field(default_factory=dict)
    domain_mean: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str]  # the MD5 of each
    scored_digest: str  # of the scored tokens and their windows, whatever settings and code led to them

    # Its labels, and how it came about.
    name: str
    tags: dict[str, Any] = field(default_factory=dict)
    size_label: int | None = None
    is_named: bool = False  # by the user, and not by the model's path
    is_fallback: bool = False  # the name is a bare commit, which is shown only for weights that have no other name
    source: str | None = None  # tells apart two folders that were typed alike
    paths: dict[str, str] = field(default_factory=dict)  # of this machine, each with the form that others get
    command: str
    reference_command: str | None = None  # which gives the reference's own numbers
    reference_commit: str | None = None
    version: str | None = None  # of lmstages
    own_notes: list[str] = field(default_factory=list)

    # Its place among the kept results. A result that is not kept has no id.
    id: str | None = None
    asked_as: dict[str, Any] = field(default_factory=dict)  # the labels that it was first kept under
    kept_at: float | None = None
    asked_at: float | None = None  # the later of two results replaces the earlier
    replaced_by: str | None = None
    removed: bool = False
    superseded: bool = False
    overlaps: list[dict[str, Any]] = field(default_factory=list)  # of its text with calibration samples
    location: ResultStore | TemporaryFolder | Path  # where its files are

    @classmethod
    def of_fields(cls, values: Fields, location: ResultStore | TemporaryFolder | Path) -> Self:
        """Make a result of stored fields. The settings and tags are copied, so the caller may change them."""
        own: Fields = {name: values[name] for name in values.keys() & _FIELDS} | {"location": location}
        return cls(**own | {name: values[name].copy() for name in ("settings", "tags") if name in values})

    @classmethod
    def of_folder(cls, location: TemporaryFolder | Path, labels: Fields) -> Self:
        """The result in a folder of the evaluate stage. A temporary folder then lasts as long as the result."""
        values = read_evaluation(paths_in(location if isinstance(location, Path) else location.path))
        notes = list(dict.fromkeys([*values["own_notes"], *labels.get("own_notes", [])]))
        return cls.of_fields(values | labels | {"own_notes": notes}, location)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return with_size_label(self.measured, self.size_label)

    @cached_property
    def definition(self) -> Definition:
        return Definition.from_flat(self.settings)

    @property
    def weights(self) -> str | None:
        return self.settings.get("weights")

    @property
    def in_memory(self) -> bool:
        """Whether the model was in memory, in which case no command can repeat the result."""
        return bool(self.settings.get("in_memory"))

    @property
    def notes(self) -> list[str]:
        """Sentences that qualify the result's numbers."""
        if not self.overlaps:
            return list(self.own_notes)
        worst = max(self.overlaps, key=lambda overlap: (overlap["of_text"], overlap["sample"]))
        others = f", as do {len(self.overlaps) - 1} more samples in part" if len(self.overlaps) > 1 else ""
        leak = (
            f"The calibration sample {worst['sample']} holds {100 * worst['of_text']:.3g}% of this text's 13-grams, "
            f"which make up {100 * worst['of_sample']:.3g}% of its own{others}. A model that was calibrated on it has "
            "seen that much of the evaluation text."
        )
        return [*self.own_notes, leak]

    @property
    def text_key(self) -> str:
        """A key that all results share which scored the same tokens."""
        return f"{self.settings.get('tokenizer')}-{self.scored_digest}"

    @property
    def nll(self) -> np.ndarray:
        """The loss of each scored token, in nats."""
        return self.array("nll")

    @cached_property
    def plan(self) -> Plan:
        return Plan(*self.array("plan"))

    def array(self, name: str) -> np.ndarray:
        return np.load(self.path(f"{name}.npy"))

    def json(self, name: str) -> Any:
        return read_json(self.path(f"{name}.json")) if f"{name}.json" in self.files else None

    def path(self, name: str) -> Path:
        if isinstance(self.location, ResultStore):
            return self.location.file(self.files[name], f"{name} of the result {self.name}")
        return self.folder / name

    @property
    def folder(self) -> Path:
        """A folder with a copy of the result's files."""
        if not isinstance(self.location, ResultStore):
            return self.location if isinstance(self.location, Path) else self.location.path
        name, caches = f"results/evaluate-{hash_of(self.files)[:16]}", self.location.caches
        for folder in (cache.state / name for cache in caches):
            changed = [file for file, md5 in self.files.items() if not caches[-1].digests.matches(folder / file, md5)]
            if not changed:
                break
        for file in changed:
            with atomic_path(folder / Path(file).name) as temporary:
                shutil.copyfile(self.path(file), temporary)
        return folder

    def to_dict(self) -> dict[str, Any]:
        """Flat: the name, `tags.*`, the settings, the metrics and the notes."""
        flat: dict[str, Any] = {"name": self.name} | {f"tags.{name}": value for name, value in self.tags.items()}
        for key, value in self.definition.flat().items():
            # Two of a protocol's keys are also the names of metrics.
            name = f"protocol.{key}" if key in ("windows", "accuracy") else key
            flat[name] = json.dumps(value) if isinstance(value, list | dict) else value
        flat |= self.metrics
        sections = {f"domains.{name}": metrics for name, metrics in self.domains.items()}
        for section, metrics in (sections | {"domain_mean": self.domain_mean}).items():
            flat |= {f"{section}.{name}": value for name, value in metrics.items()}
        return flat | {"superseded": self.superseded, "notes": " ".join(self.notes), "command": self.command}

    def relabel(self, name: str | None = None, tags: Any = None, size_bytes: int | None = None) -> Self:
        """Change the result's labels, and return the result. Tags that are not given stay, and None deletes a tag.

        A result that is not kept yet is kept once it has a name.
        """
        stored = self.location.read()[str(self.id)] if isinstance(self.location, ResultStore) else vars(self)
        changes = checked_labels(name, tags, size_bytes, stored["tags"])
        self.change(**changes | ({"replaced_by": None} if changes.keys() & {"name", "tags"} else {}))
        if self.id is None and self.is_named:
            self.keep_in(ResultStore(open_stores(Home.find())))
        return self

    def remove(self) -> None:
        """Take the result out of the home's listings and reports. `restore` undoes that."""
        if self.id is None:
            raise UserError("This result is not kept in a home, so there is nothing to remove.")
        self.change(removed=True)

    def restore(self) -> None:
        self.change(removed=False)

    def change(self, **values: Any) -> None:
        """Set fields here, and in the store if the result is kept."""
        if isinstance(self.location, ResultStore) and values:
            self.location.write(str(self.id), values)
        vars(self).update(values)
        vars(self).pop("metrics", None)

    def keep_in(self, store: ResultStore) -> None:
        store.add_files({name: self.path(name) for name in self.files}, self.files)
        asked_as = self.asked_as or {"name": self.name, "tags": self.tags, "size_label": self.size_label}
        vars(self).update(asked_as=asked_as, asked_at=time.time())
        values = {name: getattr(self, name) for name in sorted(_FIELDS - _NOT_STORED)}
        vars(self).update(id=result_id(self.files, self.name, self.tags), location=store, kept_at=self.asked_at)
        store.write(str(self.id), values)

    def __getattr__(self, name: str) -> Any:
        metrics = self.metrics if "measured" in vars(self) else {}
        if name not in metrics:
            raise AttributeError(f"This result has no {name}, only {', '.join(metrics)}.")
        return metrics[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name not in _FIELDS:
            raise AttributeError(f"A result's {name} cannot be set. Use result.relabel(name=, tags=, size_bytes=).")
        vars(self)[name] = value

    def __repr__(self) -> str:
        shown = ("perplexity", "accuracy", "kl_divergence")
        numbers = ", ".join(f"{key} {self.metrics[key]:.4g}" for key in shown if self.metrics.get(key) is not None)
        where = ", ".join(f"{key}={self.settings.get(key)}" for key in ("protocol", "seqlen"))
        return f"<Result {self.name} on {self.settings.get('dataset')} ({where}): {numbers}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the result's files, so it is whole in any process and on any machine."""
        location = self.location if isinstance(self.location, ResultStore) else None
        values = {name: getattr(self, name) for name in _FIELDS} | {"location": location}
        return values | {"_files": {name: self.path(name).read_bytes() for name in self.files}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        location = state.get("location")
        if location is None or state["id"] not in location.read():
            location, state = TemporaryFolder(), state | {"id": None}
            files = state.get("_files") or {name: path.read_bytes() for name, path in paths_in(state["folder"]).items()}
            for name, content in files.items():
                (location.path / Path(name).name).write_bytes(content)
            state = state if "measured" in state else pickled_fields(state, location.path)
        vars(self).update(vars(self.of_fields(state, location)))


_FIELDS = {one.name for one in fields(Result)}
_NOT_STORED = {"id", "kept_at", "superseded", "overlaps", "location"}


def check_tags(tags: Mapping[str, Any]) -> None:
    for name, value in tags.items():
        is_plain = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        if not is_plain or not re.fullmatch(r"[^=]+", str(name)):
            raise UserError(f"The tag {name!r} is {value!r}. A tag has a name without =, and is text or a number.")


def checked_labels(name: Any, tags: Any, size_bytes: Any, old_tags: dict[str, Any]) -> dict[str, Any]:
    """The fields of a result that these arguments of `relabel` change."""
    changes: dict[str, Any] = {}
    if name is not None:
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"A result's name is text that is not empty, not {name!r}.")
        changes |= {"name": name, "is_named": True, "is_fallback": False}
    if tags is not None:
        if not isinstance(tags, Mapping):
            raise UserError(f"tags must be names with values, as in tags={{'bits': 4}}, not {tags!r}.")
        given = {str(key): value.item() if getattr(value, "ndim", None) == 0 else value for key, value in tags.items()}
        changes["tags"] = {key: value for key, value in (old_tags | given).items() if value is not None}
        check_tags(changes["tags"])
    if size_bytes is not None:
        if isinstance(size_bytes, str | bool) or not 1 <= size_bytes < math.inf:
            raise UserError(f"size_bytes must be a number from 1 up, not {size_bytes!r}.")
        changes["size_label"] = round(size_bytes)
    return changes
