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
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.config.schema import GROUPS, KEYS
from stages.messages import UserError, shell_word

Overrides = dict[str, Any]  # dotted key -> value

_LISTED = (*GROUPS, "recipe", "model", "reference", "tokenizer", "revision", "reference_revision", "kv_cache")
_LISTED += ("target_size",)
_JOINED = ("types", "keep_stock")  # one value that lists several names
_DECIMAL = re.compile(r"\d+(\.\d+|(\.\d+)?[eE]\+?\d+)")
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\r": "\r", "\\\\": "\\"}
MAPPINGS = {"tags": ("bits", 4), "chat_template_kwargs": ("enable_thinking", False)}  # each with an example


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
        elif key in _JOINED and isinstance(value, Collection) and not isinstance(value, str):
            flat[key] = ",".join(map(str, value))
        else:
            flat[key] = _as_count(_checked_key(key), plain_value(value))
    return flat


def from_params(path: Path, users_own: Collection[str] = ()) -> Overrides:
    """A name among `users_own` is passed over, unless it is one of our keys too."""
    entries = from_yaml(path.read_bytes(), str(path))
    values = from_python({key: value for key, value in entries.items() if key in KEYS or key not in users_own})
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


def from_words(words: Sequence[str], *, split_all: bool = False) -> list[Overrides]:
    """A mapping for each combination of the values. Free text, such as a name, is a list only with `split_all`."""
    choices = {}
    for word in words:
        key, equals, text = word.lstrip("+").partition("=")
        if not equals:
            raise UserError(f"{word!r} is not of the form key=value. --help-all lists the keys.")
        choices[key] = _values(_checked_key(key), text, split_all)
    return [from_python(dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values())]


def merged(weak: Overrides, strong: Overrides) -> Overrides:
    """Lay `strong` over `weak`. Choosing another dataset or protocol drops the keys of the replaced one."""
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
    return shell_word(f"{key}={text}")


def _in_hydra_s_grammar(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_hydra_s_grammar(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_hydra_s_grammar, value)) + "]"
    if isinstance(value, str):
        return "'" + re.sub(r"(\\*)('|\Z)", lambda end: end[1] * 2 + (end[2] and "\\'"), value) + "'"
    return json.dumps(value)


def _values(key: str, text: str, split_all: bool) -> list[Any]:
    if is_entry(key) or KEYS[key].is_text:
        # A comma parts a list's values, except within quotes or a glob's braces.
        pieces = re.findall(r"""'[^']*'|"[^"]*"|(?:\{[^}]*}|[^,])+""", text)
        is_list = (split_all and key not in _JOINED) or key in _LISTED or (key in KEYS and KEYS[key].rules.choices)
        is_list = is_list or (key.endswith("dataset.path") and all(map(_exists, pieces)))
        is_real_path = key.endswith(("path", "model", "reference", "tokenizer")) and _exists(text)
        pieces = pieces if is_list and pieces and not is_real_path else [text]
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
        return list(override.sweep_iterator()) if override.is_sweep_override() else [override.value()]
    except HydraException as error:
        raise UserError(f"{key}={text} cannot be read: {str(error).splitlines()[0]}") from None


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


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
    """Read an integer, which may be written as 1e5.

    A size is rounded to whole bytes, since it is often derived from bits.
    """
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
        advice = f"Did you mean {close[0]}?" if close else "A command's --help-all lists them."
        raise UserError(f"There is no setting named {key}. {advice}")
    return key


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
