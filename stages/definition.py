"""The definition of a figure: everything that a reader needs in order to know what it may be compared with."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from typing_extensions import Self


@dataclass(frozen=True)
class Labels:
    """Names for the reader. They change no figure, so figures that differ only in these are comparable."""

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
    dtype: str | None = None
    logits: str | None = None  # as they really were: float32, or as the model rounds them
    engine: str | None = None  # only a GGUF file has one
    reference_dtype: str | None = None
    reference_logits: str | None = None
    reference_engine: str | None = None
    engine_build: str | None = None  # this and the next two are llama.cpp's
    kv_cache: str | None = None
    flash_attention: bool | None = None
    trust_remote_code: bool | None = None
    scorer: str | None = None  # the version of the score stage


@dataclass(frozen=True)
class Definition:
    labels: Labels
    model: ModelFacts
    settings: dict[str, Any]  # every other setting, and the text's digest; comparable figures agree in all of them

    @classmethod
    def from_flat(cls, values: dict[str, Any]) -> Self:
        """Any key that is neither a label nor a fact about the model is a setting."""
        settings = dict(values)

        def take(kind: type) -> dict[str, Any]:
            return {field.name: settings.pop(field.name) for field in fields(kind) if field.name in settings}

        labels, model = Labels(**take(Labels)), ModelFacts(**take(ModelFacts))
        return cls(labels, model, settings)

    def flat(self) -> dict[str, Any]:
        """The form that a manifest and `Result.settings` hold."""
        return asdict(self.labels) | asdict(self.model) | self.settings
