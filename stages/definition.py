"""The definition of a result: everything that a reader needs in order to know what it may be compared with."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from typing_extensions import Self

from stages.run_options import RESOLVED_OPTIONS, of_reference

RUN_FACTS = (*RESOLVED_OPTIONS, "transformers_version")  # recorded for the model, and again for the reference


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

        run = {name: settings.pop(name, None) for name in (*RUN_FACTS, *of_reference(dict.fromkeys(RUN_FACTS)))}
        return cls(Labels(**take(Labels)), ModelFacts(**take(ModelFacts), run=run), settings)

    def flat(self) -> dict[str, Any]:
        """The form that a manifest and `Result.settings` hold."""
        return asdict(self.labels) | self.model.flat() | self.settings
