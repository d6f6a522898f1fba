"""Overrides as users give them, on a command line, in params.yaml or as Python values, made into one flat mapping.

A setting that holds text takes what was typed as it is, so the revision 1234e56 is not read as a number and a path
needs no quotes. Everything else follows Hydra's grammar.
"""

import difflib
import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.config.mappings import MAPPINGS, flat_entries, is_entry, typed_entry
from stages.config.schema import GROUPS, KEYS
from stages.messages import UserError

Overrides = dict[str, Any]  # dotted key -> value

_DECIMAL = re.compile(r"\d+(\.\d+|(\.\d+)?[eE]\+?\d+)")
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\r": "\r", "\\\\": "\\"}


def from_python(settings: Mapping[str, Any]) -> Overrides:
    """`dataset={"name": "files", "path": p}` is `dataset=files dataset.path=p`."""
    flat: Overrides = {}
    for key, value in settings.items():
        if key in MAPPINGS and value is not None:
            flat |= from_python(flat_entries(key, value))
        elif key in GROUPS and isinstance(value, Mapping):
            if "name" in value:
                flat[key] = plain_value(value["name"])
            flat |= from_python({f"{key}.{name}": item for name, item in value.items() if name != "name"})
        else:
            flat[key] = _as_count(_checked_key(key), plain_value(value))
    return flat


def from_params(path: Path) -> Overrides:
    values = from_python(from_yaml(path.read_bytes(), str(path)))
    values |= {key: typed_entry(key, value) for key, value in values.items() if is_entry(key)}
    return {key: value for key, value in values.items() if value is not None or "." in key}


def from_yaml(text: bytes, path: str) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads every scalar but null as text, and leaves the schema to give it a type."""

        yaml_implicit_resolvers = {
            first: [rule for rule in rules if rule[0].endswith(":null")]
            for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
        }

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value]
            if twice := [key for key in keys if keys.count(key) > 1]:
                raise UserError(f"{path} sets {twice[0]} twice. Keep one.")
            return super().construct_mapping(node, deep)

    try:
        content = yaml.load(text, Loader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`.")
    return content


def from_words(words: Sequence[str], *, sweep: bool = False) -> list[Overrides]:
    """One mapping, or with `sweep` one for each combination of the values."""
    choices = {}
    for word in words:
        key, equals, text = word.lstrip("+").partition("=")
        if not equals:
            raise UserError(f"{word!r} is not of the form key=value. --help lists the keys.")
        choices[key] = _values(_checked_key(key), text, sweep)
    return [from_python(dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values())]


def merged(weak: Overrides, strong: Overrides) -> Overrides:
    """Choosing another dataset or protocol drops what was set for the one that it replaces."""
    changed = [group for group in GROUPS if group in weak and group in strong and strong[group] != weak[group]]
    replaced = tuple(f"{group}." for group in changed)
    return {key: value for key, value in weak.items() if not key.startswith(replaced)} | strong


def to_word(key: str, value: Any) -> str:
    """The shell word that `from_words` reads back as this value."""
    if value is None:
        text = "null"
    elif isinstance(value, bool):
        text = str(value).lower()
    elif isinstance(value, dict | list):
        text = _in_hydra_s_grammar(value)
    else:
        text = str(value)
    if key.endswith("separator"):
        text = text.translate({ord(plain): escaped for escaped, plain in _ESCAPES.items()})
    if isinstance(value, str) and (
        text == "null" or _is_quoted(text) or (is_entry(key) and typed_entry(key, text) != text)
    ):
        text = f'"{text}"'
    return shlex.quote(f"{key}={text}")


def _in_hydra_s_grammar(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_hydra_s_grammar(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_hydra_s_grammar, value)) + "]"
    if isinstance(value, str):
        return "'" + re.sub(r"(\\*)('|\Z)", lambda end: end[1] * 2 + (end[2] and "\\'"), value) + "'"
    return json.dumps(value)


def _values(key: str, text: str, sweep: bool) -> list[Any]:
    if is_entry(key) or KEYS[key].is_text:
        # A comma parts a sweep's values, except within quotes or a glob's braces.
        pieces = re.findall(r"""'[^']*'|"[^"]*"|(?:\{[^}]*}|[^,])+""", text) if sweep and text else [text]
        return [
            typed_entry(key, _text(key, one)) if is_entry(key) and not _is_quoted(one) else _text(key, one)
            for one in pieces
        ]
    if key in MAPPINGS:
        with suppress(ValueError):  # JSON, as vLLM and llama.cpp take a template's arguments
            return [json.loads(text)]
    if re.fullmatch(r"[\w.+-]+", text):  # the schema gives a plain word its type, which spares importing Hydra
        return [None if text.lower() == "null" else text]
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"{key}={text}")
        if not override.is_sweep_override():
            return [override.value()]
        if sweep:
            return list(override.sweep_iterator())
    except HydraException as error:
        raise UserError(f"{key}={text} cannot be read: {str(error).splitlines()[0]}") from None
    raise UserError(f"{key}={text} gives several values. Add -m to run each of them.")


def _text(key: str, text: str) -> str | None:
    if text == "null":
        return None
    text = text[1:-1] if _is_quoted(text) else text
    return re.sub(r"\\[ntr\\]", lambda match: _ESCAPES[match[0]], text) if key.endswith("separator") else text


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] and text[0] in "'\""


def plain_value(value: Any) -> Any:
    """Paths and torch's names as text, NumPy's numbers as Python's, and a caller's Hydra containers as plain ones."""
    if isinstance(value, Mapping):
        return {key: plain_value(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain_value(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _as_count(key: str, value: Any) -> Any:
    """A count may be written as 1e5. A size is often worked out from bits, so it is rounded to whole bytes."""
    if is_entry(key) or KEYS[key].type not in (int, int | None):
        return value
    number = float(value) if isinstance(value, str) and _DECIMAL.fullmatch(value) else value
    if isinstance(number, float) and math.isfinite(number) and (number.is_integer() or key == "size_bytes"):
        return round(number)
    return value


def _checked_key(key: str) -> str:
    if key not in KEYS and not is_entry(key):
        close = [name for name in KEYS if name.endswith(f".{key}")]
        close += difflib.get_close_matches(str(key), KEYS, 1)
        advice = f"Did you mean {close[0]}?" if close else "`python -m stages.sample --help` lists them."
        raise UserError(f"There is no setting named {key}. {advice}")
    return key
