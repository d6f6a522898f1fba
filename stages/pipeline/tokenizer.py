"""Freeze the model's tokenizer, without its name, so that every model that tokenizes alike shares later stages."""

from dataclasses import dataclass
from pathlib import Path

from stages.pipeline.records import Counts
from stages.pipeline.runtime import Runtime
from stages.tokens.source import TokenizerSource

LIBRARIES = ("tokenizers", "transformers")


@dataclass(frozen=True)
class Settings:
    """The source decides everything."""


@dataclass(frozen=True)
class Inputs:
    source: TokenizerSource


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    frozen = inputs.source.freeze()
    frozen.save(out)
    return {"vocab_size": frozen.options["vocab_size"]}
