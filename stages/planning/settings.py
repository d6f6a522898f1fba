"""Fills a stage's settings from the configuration, and works out the values that several stages share.

A field that its stage does not work out takes the value of the key of the same name.
"""

from dataclasses import fields
from typing import Any, TypeVar

from stages.config.schema import KEYS, Config
from stages.messages import UserError
from stages.planning.datasets import dataset_of
from stages.tokens.choice import TokenizerChoice
from stages.util.keys import DERIVED, Kind

Settings = TypeVar("Settings")
_USUAL_SEQLEN = 2048
_MAX_CONTEXT = 2**31  # a tokenizer that knows none states a larger one
_NOT_DEFINING = {name.rpartition(".")[2] for name, key in KEYS.items() if key.rules.kind is not Kind.DEFINING}


def fill(kind: type[Settings], config: Config, role: str, **worked_out: Any) -> Settings:
    """Fill in a stage's settings. A top-level key overrides the protocol's, which overrides the dataset's."""
    sections: list[Any] = [config, config.protocol] if role == "eval" else [config]
    sections.append(dataset_of(config, role))
    values = {}
    for field in fields(kind):  # type: ignore[arg-type]
        candidates = [getattr(section, field.name) for section in sections if hasattr(section, field.name)]
        if candidates:
            values[field.name] = next((value for value in candidates if value is not None), None)
    return kind(**values | worked_out)


def defining_values(all_settings: list[Any]) -> dict[str, Any]:
    """What a result's definition takes from the settings of the stages that made it: all but the ways of running."""
    values = {}
    for settings in all_settings:
        for field in fields(settings):
            if field.metadata != DERIVED and field.name not in _NOT_DEFINING:
                values[field.name] = getattr(settings, field.name)
    return values


def default_seqlen(config: Config, role: str, context: int | None) -> int:
    if config.whole_context:
        if context is None or context > _MAX_CONTEXT:
            raise UserError("whole_context=true needs the model's context, which is not stated here. Set seqlen.")
        return context
    usual = config.protocol.seqlen if role == "eval" else config.sample_seqlen
    if usual is None:
        follows_context = config.protocol.windows in ("rolling", "choices")  # as lm-evaluation-harness does
        usual = context if follows_context and context and context <= _MAX_CONTEXT else _USUAL_SEQLEN
    return usual if context is None else min(usual, context)


def tokenizer_choice(config: Config, role: str) -> TokenizerChoice:
    slow = bool(fill(TokenizerChoice, config, role).slow_tokenizer)
    is_rebuilt = config.rebuilt_tokenizer and not (slow or config.tokenizer_json)
    return TokenizerChoice(slow, config.tokenizer_json and not slow, config.no_legacy and slow, is_rebuilt)


def bos_of(config: Config, role: str) -> str:
    return config.bos or (config.protocol.bos if role == "eval" else "tokenizer")


def eval_draws(config: Config) -> int | None:
    """How many random spans make up the evaluation text. A protocol with documents of its own takes none."""
    return None if config.protocol.documents else config.eval_dataset.eval_draws
