"""The definition of a result: everything that a reader needs in order to know what it may be compared with."""

import json
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from typing_extensions import Self

from stages.scoring.run_options import RESOLVED_OPTIONS, of_reference

RUN_FACTS = (*RESOLVED_OPTIONS, "transformers_version", "placement")  # of the model, and again of the reference
_BOTH_RUNS = (*RUN_FACTS, *of_reference(dict.fromkeys(RUN_FACTS)))


def is_on(value: Any) -> bool:
    return value is not None and value is not False


@dataclass(frozen=True)
class Labels:
    """Names for the reader. They change no number, so results that differ only in these are comparable."""

    dataset: str = ""
    split: str | None = None
    protocol: str = ""
    reference: str | None = None
    recipe: str | None = None


@dataclass(frozen=True)
class ModelFacts:
    """What was scored. These may differ between the rows of one column."""

    weights: str | None = None  # a digest, or a hub commit
    in_memory: bool | None = None  # if so, `weights` only tells models apart, and nothing can load them again
    reference_weights: str | None = None
    tokenizer: str | None = None  # a digest
    bos_id: int | None = None  # the token that was put before windows, if any was
    scorer: str | None = None  # the version of the score stage
    run: dict[str, Any] = field(default_factory=dict)  # the `RUN_FACTS` of the model and of the reference

    @classmethod
    def names(cls) -> set[str]:
        return {field.name for field in fields(cls)} - {"run"} | set(_BOTH_RUNS)

    def options(self, prefix: str = "") -> dict[str, Any]:
        """The model's options or, with the prefix `reference_`, the reference's."""
        return {name: self.run[prefix + name] for name in RESOLVED_OPTIONS}

    def get(self, name: str) -> Any:
        return self.run[name] if name in self.run else getattr(self, name)

    def flat(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "run"} | self.run


@dataclass(frozen=True)
class Definition:
    labels: Labels
    model: ModelFacts
    settings: dict[str, Any]  # every other setting, and the text's digest; comparable results agree in all of them

    @classmethod
    def from_flat(cls, values: dict[str, Any]) -> Self:
        """Any key that is neither a label nor a fact about the model is a setting."""
        settings = dict(values)

        def take(kind: type) -> dict[str, Any]:
            return {field.name: settings.pop(field.name) for field in fields(kind) if field.name in settings}

        run = {name: settings.pop(name, None) for name in _BOTH_RUNS}
        return cls(Labels(**take(Labels)), ModelFacts(**take(ModelFacts), run=run), settings)

    @cached_property
    def settings_key(self) -> str:
        """A key that comparable results share.

        Settings that are off are left out, so a new setting changes no old key.
        """
        settings = {key: value for key, value in self.settings.items() if is_on(value) or key == "canonical"}
        return json.dumps(settings, sort_keys=True)

    @cached_property
    def reference_key(self) -> tuple[Any, ...] | None:
        """A key that all results share whose reference has the same weights and ran in the same way."""
        weights = self.model.reference_weights or self.labels.reference
        return (weights, *(value or None for value in self.model.options("reference_").values())) if weights else None

    @cached_property
    def run_key(self) -> str:
        """All of the definition but its labels, the model's weights, and the versions of the code."""
        options = [value or None for value in self.model.options().values()]
        return f"{self.settings_key}{[self.reference_key, self.model.tokenizer, self.model.bos_id, options]}"

    def flat(self) -> dict[str, Any]:
        """The form that a manifest and `Result.settings` hold."""
        return vars(self.labels) | self.model.flat() | self.settings
