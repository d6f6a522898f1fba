"""A result's tags, as flat overrides such as `tags.bits`."""

import re
from collections.abc import Mapping
from typing import Any

from stages.messages import UserError
from stages.result.labels import check_tags

PREFIX = "tags."


def is_tag(key: str) -> bool:
    return isinstance(key, str) and key.startswith(PREFIX)


def flat_tags(tags: Any) -> dict[str, Any]:
    if not isinstance(tags, Mapping):
        raise UserError(f"tags must be names with values, as in tags.bits=4 or tags={{'bits': 4}}, not {tags!r}.")
    return {f"{PREFIX}{name}": value for name, value in tags.items()}


def tags_in(overrides: Mapping[str, Any]) -> dict[str, Any]:
    tags = {key.removeprefix(PREFIX): value for key, value in overrides.items() if is_tag(key) and value is not None}
    check_tags(tags)
    return tags


def typed_tag(text: Any) -> Any:
    """A typed value is a number or a truth value only if that is written the same way, so 007 and 1.10 stay text."""
    if not isinstance(text, str):
        return text
    if re.fullmatch(r"0|-?[1-9]\d{0,17}", text):
        return int(text)
    if re.fullmatch(r"-?\d+\.\d+|\de-\d+", text) and repr(float(text)) == text:
        return float(text)
    return {"true": True, "false": False}.get(text, text)
