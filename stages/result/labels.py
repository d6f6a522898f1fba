"""What a result's labels may be."""

import math
import re
from collections.abc import Mapping
from typing import Any

from stages.messages import UserError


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
