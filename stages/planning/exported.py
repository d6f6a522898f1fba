"""A reference file brings its own text, tokenizer and protocol. These are the keys that it decides."""

from collections.abc import Iterable
from typing import Any

from stages.config.overrides import Overrides, to_word
from stages.config.schema import GROUPS, KEYS, Config
from stages.messages import UserError
from stages.planning.models import Models
from stages.scoring.run_options import OPTION_KEYS
from stages.util.keys import Kind

_OF_THE_REQUEST = ("model", "revision", "reference", "reference_revision", *OPTION_KEYS)


def is_decided_by_a_file(key: str) -> bool:
    """An entry of a mapping, such as `chat_template_kwargs.x`, counts as the mapping."""
    rules = KEYS[key if key in KEYS else key.partition(".")[0]].rules
    is_for_evaluation = rules.role != "train" or key == "seed"
    return rules.kind is Kind.DEFINING and is_for_evaluation and key not in _OF_THE_REQUEST


def decided_values(config: Config, models: Models) -> dict[str, Any]:
    """What a reference file records of the request that makes it. Paths and names of other models are left out."""
    keys = [key for key in KEYS if is_decided_by_a_file(key) and not key.startswith("dataset")]
    values = {key: config.value(key).name if key in GROUPS else config.value(key) for key in keys}
    options = models.reference_options
    values |= {"seqlen": models.seqlen("eval"), "reference_dtype": options and options.dtype}
    left_out = ("tokenizer", "eval_dataset.path", "eval_dataset.include_path", "eval_dataset.sources")
    return {key: value for key, value in values.items() if key not in left_out}


def check_agrees(models: Models, given: Overrides, keys: Iterable[str]) -> None:
    """Refuse the first of these keys whose given value is not the reference file's."""
    assert models.reference and models.reference.exported
    config, stored = models.config, models.reference.exported.facts["keys"]
    for key in (key for key in keys if given[key] is not None and is_decided_by_a_file(key)):
        own = key if key in KEYS else key.partition(".")[0]
        name, value = f"eval_{own}" if own.startswith("dataset") else own, config.value(own)
        if name not in stored or stored[name] != (value.name if own in GROUPS else value):
            theirs = f"was made with {to_word(own, stored[name])}" if name in stored else "decides that itself"
            raise UserError(
                f"{to_word(key, given[key])} contradicts the reference file, which {theirs}. The file brings its own "
                f"text, tokenizer and protocol. Leave {key} out, or export another reference."
            )


def without_decided_keys(models: Models, given: Overrides) -> Overrides:
    """The given keys that a reference file leaves open. Any other must agree with the file."""
    if not (models.reference and models.reference.exported):
        return given
    check_agrees(models, given, given)
    return {key: value for key, value in given.items() if not is_decided_by_a_file(key)}
