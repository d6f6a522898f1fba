"""A result: one model's numbers on one text, which never change, and its labels, which may."""

import json
import math
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Self

from stages.messages import UserError, without_advice
from stages.result import standing
from stages.result.definition import Definition
from stages.result.evaluation import paths_in, read_evaluation, result_id
from stages.result.old_formats import pickled_fields
from stages.result.paths import paths_of, without_paths
from stages.result.store import Fields, ResultStore, text_key
from stages.scoring.metrics import with_size_label
from stages.store.dvc_cache import hash_of, open_stores
from stages.store.home import Home
from stages.util.files import TemporaryFolder, atomic_path, read_json
from stages.windows.plan import Plan

_ROUNDING = 1e-6  # the KL divergence between two runs of one model
Location = ResultStore | TemporaryFolder | Path


def corpus_sentence(finding: dict[str, Any]) -> str:
    """What the overlap stage found."""
    share = f"{100 * finding['of_text']:.3g}%" if finding["grams_found"] else "none"
    sentence = (
        f"The training data in {finding['corpus']}, of {finding['corpus_tokens']:,} tokens, holds {share} of the "
        f"{finding['grams']:,} 13-grams of {finding['text']}"
    )
    if finding.get("questions_found"):
        sentence += f", from {finding['questions_found']:,} of {finding['questions_checked']:,} questions"
    elif finding["passages"]:
        sentence += f", with a run of {finding['longest_run']:,} tokens"
    return f"{sentence}."


@dataclass(kw_only=True)
class Labels:
    """What a result is called, and its place among the kept results."""

    name: str
    tags: dict[str, Any] = field(default_factory=dict)
    size_label: int | None = None
    is_named: bool = False  # by the user, and not by the model's path
    is_fallback: bool = False  # the name is a bare commit, which is shown only for weights that have no other name

    store: ResultStore | None = None  # this and the rest are set once it is kept
    id: str | None = None
    asked_as: dict[str, Any] = field(default_factory=dict)  # the labels that it was first kept under
    kept_at: float | None = None  # these two order listings, and decide nothing
    asked_at: float | None = None
    removed: bool = False
    superseded: bool = False


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """Each entry of `metrics` is also an attribute: `result.perplexity`, `result.kl_divergence`, and so on."""

    settings: dict[str, Any]  # its definition, flat
    measured: dict[str, Any]  # the metrics, without the size label
    domains: dict[str, dict[str, Any]] = field(default_factory=dict)
    domain_mean: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str]  # the MD5 of each
    location: Location  # where those files are
    scored_digest: str  # of the scored tokens and their windows, whatever settings and code led to them
    model_file: dict[str, Any] | None = None  # a GGUF file's `bytes`, `sha256` and `types`
    rows_digest: str | None = None  # of the dataset's rows, before any protocol or template

    source: str | None = None  # tells apart two folders that were typed alike
    paths: dict[str, str] = field(default_factory=dict)  # of this machine, each with the form that others get
    command: str
    reference_command: str | None = None  # which gives the reference's own numbers
    reference_commit: str | None = None
    version: str | None = None  # of lmstages
    own_notes: list[str] = field(default_factory=list)
    overlaps: list[dict[str, Any]] = field(default_factory=list)  # of its text with calibration samples and corpora

    labels: Labels

    @classmethod
    def of_fields(cls, values: Fields, location: Location) -> Self:
        """Make a result of stored fields. The settings and tags are copied, so the caller may change them."""
        own: Fields = {name: values[name] for name in values.keys() & _MEASURED}
        own["settings"] = dict(values["settings"])
        store = location if isinstance(location, ResultStore) else None
        return cls(**own, location=location, labels=Labels(**_labels_in(values), store=store))

    @classmethod
    def of_folder(cls, location: TemporaryFolder | Path, labels: Fields) -> Self:
        """The result in a folder of the evaluate stage. A temporary folder then lasts as long as the result."""
        values = read_evaluation(paths_in(location if isinstance(location, Path) else location.path))
        notes = list(dict.fromkeys([*values["own_notes"], *labels.get("own_notes", [])]))
        return cls.of_fields(values | labels | {"own_notes": notes}, location)

    def to_fields(self) -> Fields:
        return {name: getattr(self if name in _MEASURED else self.labels, name) for name in sorted(_MEASURED | _LABELS)}

    def with_labels(self, **labels: Any) -> Self:
        """A copy with other labels. The store is not changed."""
        return replace(self, labels=replace(self.labels, **labels))

    def as_shared(self) -> Self:
        """A copy whose commands and notes hold no path of this machine."""
        texts = {name: getattr(self, name) for name in ("command", "reference_command", "own_notes")}
        return replace(self, **without_paths(texts, paths_of(self.to_fields())))

    @property
    def name(self) -> str:
        return self.labels.name

    @property
    def tags(self) -> dict[str, Any]:
        return self.labels.tags

    @property
    def id(self) -> str | None:
        return self.labels.id

    @property
    def removed(self) -> bool:
        return self.labels.removed

    @property
    def superseded(self) -> bool:
        return self.labels.superseded

    @property
    def metrics(self) -> dict[str, Any]:
        return with_size_label(self.measured, self.labels.size_label)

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
    def differs_from_its_digest(self) -> bool:
        """Whether the model has its reference's digest and yet other predictions, as two models in memory may."""
        has_the_digest = self.in_memory and self.weights == self.settings.get("reference_weights")
        return has_the_digest and (self.measured.get("kl_divergence") or 0) > _ROUNDING

    @property
    def notes(self) -> list[str]:
        """Sentences that qualify the result's numbers. Advice to the one who ran it is left out."""
        return list(dict.fromkeys(map(without_advice, self.own_notes))) + self.leak_notes

    @property
    def leak_notes(self) -> list[str]:
        """Of the samples, and of the versions of each corpus, only the one that holds the most is named."""
        ranked = sorted(self.overlaps, key=lambda one: (one["of_text"], one.get("sample", "")))
        notes = [
            f"{corpus_sentence(worst)} A model that was trained on it has seen that much of the evaluation text."
            for worst in {(one["corpus"], one["text_digest"]): one for one in ranked if "corpus" in one}.values()
        ]
        if not (samples := [one for one in ranked if "sample" in one]):
            return notes
        worst, others = samples[-1], f", as do {len(samples) - 1} more samples in part" if len(samples) > 1 else ""
        return [
            f"The calibration sample {worst['sample']} holds {100 * worst['of_text']:.3g}% of this text's 13-grams, "
            f"which make up {100 * worst['of_sample']:.3g}% of its own{others}. A model that was calibrated on it has "
            "seen that much of the evaluation text.",
            *notes,
        ]

    @property
    def text_key(self) -> str:
        """A key that all results share which scored the same tokens."""
        return text_key({"settings": self.settings, "scored_digest": self.scored_digest})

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
        if store := self.labels.store:
            before = standing.read(store)[str(self.id)]
            store.change(str(self.id), checked_labels(name, tags, size_bytes, before["tags"]))
            standing.after_relabelling(store, str(self.id), before["superseded"])
            self._take_labels(store, str(self.id))
        else:
            self._set_labels(checked_labels(name, tags, size_bytes, self.tags))
            if self.labels.is_named:
                store = ResultStore(open_stores(Home.find()))
                self._take_labels(store, self.add_to(store))
        return self

    def remove(self) -> None:
        """Take the result out of the home's listings and reports. `restore` undoes that."""
        if self.labels.store is None:
            raise UserError("This result is not kept in a home, so there is nothing to remove.")
        self.labels.store.change(str(self.id), {"removed": True})
        self.labels.removed = True

    def restore(self) -> None:
        if store := self.labels.store:
            if self.id in store.purged():
                raise UserError(f"The files of {self.name} were purged. Its own command makes it again.")
            store.change(str(self.id), {"removed": False})
            self._take_labels(store, str(self.id))

    def add_to(self, store: ResultStore) -> str:
        """Store a copy, which replaces any result with the same labels and definition. Returns its id."""
        stored, new_id = standing.read(store), result_id(self.files, self.name, self.tags)
        values = {name: value for name, value in self.to_fields().items() if name not in _NOT_STORED}
        values["asked_as"] = self.labels.asked_as or {key: values[key] for key in ("name", "tags", "size_label")}
        values |= standing.next_turn(stored, values)
        store.add_files({name: self.path(name) for name in self.files}, self.files, new_id)
        if new_id in stored:  # it was kept under these labels before, and has others now
            store.change(new_id, values)
        else:
            store.write(new_id, values)
        values["id"] = new_id
        standing.replace(store, [] if values["is_fallback"] else standing.rivals(stored, values), values)
        return new_id

    def _take_labels(self, store: ResultStore, kept_id: str) -> None:
        self._set_labels(_labels_in(standing.read(store)[kept_id]) | {"store": store})

    def _set_labels(self, values: Fields) -> None:
        for name, value in values.items():
            setattr(self.labels, name, value)

    def __getattr__(self, name: str) -> Any:
        metrics = self.metrics if "labels" in vars(self) else {}
        if name not in metrics:
            raise AttributeError(f"This result has no {name}, only {', '.join(metrics)}.")
        return metrics[name]

    def __repr__(self) -> str:
        shown = ("perplexity", "accuracy", "kl_divergence")
        numbers = ", ".join(f"{key} {self.metrics[key]:.4g}" for key in shown if self.metrics.get(key) is not None)
        where = ", ".join(f"{key}={self.settings.get(key)}" for key in ("protocol", "seqlen"))
        return f"<Result {self.name} on {self.settings.get('dataset')} ({where}): {numbers}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the result's files, so it is whole in any process and on any machine."""
        files = {name: self.path(name).read_bytes() for name in self.files}
        return self.to_fields() | {"location": self.labels.store, "_files": files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        location = state.get("location")
        if location is None or state["id"] not in location.read():
            location, state = TemporaryFolder(), state | {"id": None}
            files = state.get("_files") or {name: path.read_bytes() for name, path in paths_in(state["folder"]).items()}
            for name, content in files.items():
                (location.path / Path(name).name).write_bytes(content)
            state = state if "measured" in state else pickled_fields(state, location.path)
        vars(self).update(vars(self.of_fields(state, location)))


_MEASURED = {one.name for one in fields(Result)} - {"labels", "location"}
_LABELS = {one.name for one in fields(Labels)} - {"store"}
_NOT_STORED = {"id", "kept_at", "superseded", "overlaps"}


def _labels_in(values: Fields) -> Fields:
    return {name: values[name] for name in values.keys() & _LABELS} | {"tags": dict(values.get("tags", {}))}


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
