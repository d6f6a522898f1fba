"""How metrics and settings are written as text."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from stages.messages import in_units, printable
from stages.result.definition import is_on
from stages.scoring.metrics import METRICS

HEAD_ONLY = "the head of the text and no random sample of it, so an interval says little about the rest."


def heading(metric: str) -> str:
    return METRICS[metric].name


def number(metric: str, value: float | None) -> str:
    if value is None:
        return "overflow"
    if metric == "size_bytes":
        return in_units(value)
    if METRICS[metric].digits == ".4g" and 1e-4 <= value < 999:
        return f"{value:#.4g}"  # with its trailing zeros
    return format(value, METRICS[metric].digits if value < 1e6 or METRICS[metric].is_count else ".3g")


def in_words(names: Sequence[str], most: int = 6) -> str:
    """Join names as in "a, b and c", or "a, b and 7 more"."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def type_shares(weights: Counter[str]) -> str:
    """Each type's share of a file's weights, as in "Q4_K 81%, Q6_K 19%". Those that round to 0% are left out."""
    total = weights.total()
    return ", ".join(f"{kind} {count / total:.0%}" for kind, count in weights.most_common() if 200 * count > total)


def spread(metric: str, deviation: float) -> str:
    """A standard deviation. Where its metric has significant digits and not decimals, two are enough."""
    if METRICS[metric].digits.endswith("g") and deviation < 10:
        return np.format_float_positional(deviation, 2, fractional=False, trim="-")
    return number(metric, deviation)


def setting(key: str, value: Any) -> str:
    """`key=value`, with quotes and escapes wherever a value could be misread, as a separator of spaces would be."""
    bare = isinstance(value, str) and re.fullmatch(r"[\w./@:+-]+", value)
    return printable(f"{key}={value if bare else json.dumps(value, ensure_ascii=False)}")


def describe(settings: dict[str, Any]) -> str:
    """The settings on one line, without those that are off. `canonical` is always shown."""
    shown = {key: value for key, value in settings.items() if is_on(value) or key == "canonical"}
    return ", ".join(f"{key}: {described_value(value)}" for key, value in shown.items())


def described_value(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return "; ".join(f"({describe(item)})" for item in value)
    if isinstance(value, str) and value.strip() and value.isprintable():
        return value
    return repr(value)
