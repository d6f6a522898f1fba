"""The two keys that hold a mapping of the user's own names, whose entries are overrides such as `tags.bits`."""

import re
from collections.abc import Mapping
from typing import Any

from stages.messages import UserError

MAPPINGS = {"tags": ("bits", 4), "chat_template_kwargs": ("enable_thinking", False)}  # each with an example


def is_entry(key: str) -> bool:
    return isinstance(key, str) and "." in key and key.partition(".")[0] in MAPPINGS


def flat_entries(key: str, entries: Any) -> dict[str, Any]:
    if not isinstance(entries, Mapping):
        name, value = MAPPINGS[key]
        examples = f"{key}.{name}={str(value).lower()} or {key}={ {name: value}!r}"
        raise UserError(f"{key} must be names with values, as in {examples}, not {entries!r}.")
    return {f"{key}.{name}": value for name, value in entries.items()}


def entries_in(key: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in overrides.items() if name.startswith(f"{key}.") and value is not None}
    return {name.removeprefix(f"{key}."): value for name, value in own.items()}


def typed_entry(key: str, text: Any) -> Any:
    """A typed value is a number or a truth value only if that is written the same way, so 007 and 1.10 stay text."""
    if not isinstance(text, str):
        return text
    if re.fullmatch(r"0|-?[1-9]\d{0,17}", text):
        return int(text)
    if re.fullmatch(r"-?\d+\.\d+|\de-\d+", text) and repr(float(text)) == text:
        return float(text)
    # A template would take the text False for true.
    return {"true": True, "false": False}.get(text if key.startswith("tags") else text.lower(), text)
