"""Freeze the model's tokenizer, without its name, so that every model that tokenizes alike shares later stages."""

from dataclasses import dataclass
from pathlib import Path

from stages.pipeline.records import Counts, Runtime
from stages.tokens.source import TokenizerSource

LIBRARIES = ("sentencepiece", "tokenizers", "transformers")


@dataclass(frozen=True)
class Settings:
    """Which tokenizer is built. `Inputs.source` applies these settings, which are repeated here for the definition."""

    slow_tokenizer: bool = False
    tokenizer_json: bool = False
    no_legacy: bool = False


@dataclass(frozen=True)
class Inputs:
    source: TokenizerSource


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    frozen = inputs.source.freeze()
    frozen.save(out)
    return {"vocab_size": frozen.options["vocab_size"]}
