"""The results that a home keeps: adding one, listing them, and which of them stand."""

import difflib
import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from stages.messages import UserError, say
from stages.result import old_formats
from stages.result.overlap import record_overlaps, with_more_overlaps
from stages.result.result import Result
from stages.result.store import ResultStore
from stages.store import locks
from stages.store.dvc_cache import open_stores
from stages.store.home import Home

_SCIENTIFIC = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")
_SHORTEST_DIGEST = 6  # characters of one that find it


def open_store(home: Home) -> ResultStore:
    store = ResultStore(open_stores(home))
    old_formats.import_old_results(store)
    return store


def all_results(store: ResultStore) -> list[Result]:
    """Read every result, oldest first, including the superseded and the removed."""
    stored, overlaps = store.read(), store.overlaps()
    results = [Result.of_fields(fields, store) for fields in old_formats.aligned(list(stored.values()), store)]
    results.sort(key=lambda result: result.asked_at or 0)
    proper_names = {result.weights: result.name for result in results if not (result.is_fallback or result.removed)}
    for result in results:
        vars(result)["overlaps"] = overlaps.get(result.text_key, [])
        if result.is_fallback and result.weights in proper_names:
            # It takes the name, but must not make these weights the newest to have it.
            vars(result).update(name=proper_names[result.weights], asked_at=0)
    lost_successor = (result for result in results if result.replaced_by not in stored and result.replaced_by)
    for result in (*_superseded_among(results), *lost_successor):
        vars(result)["superseded"] = True
    _mark_stale_commands(results)
    return results


def for_a_report(results: list[Result], home: Home) -> list[Result]:
    """Each result once, marked if another of them replaces it, and with its overlaps with the home's samples."""
    results = list({(result.id, result.name) if result.id else result: result for result in results}.values())
    own = [result for result in results if not isinstance(result.location, Path)]  # a loaded folder is whole
    if not own:
        return results
    store = open_store(home)
    record_overlaps(store, own)
    superseded, overlaps = _superseded_among(own), store.overlaps()
    more = {result: overlaps.get(result.text_key, []) for result in own}
    return [
        with_more_overlaps(replace(result, superseded=True) if result in superseded else result, more.get(result, []))
        for result in results
    ]


def keep(store: ResultStore, new: Result) -> Result:
    """Store a new result, and return it. If the store has the same result already, update and return that one."""
    with locks.locked(store.caches[-1], "results"):
        results = all_results(store)
        old = _earlier_answer(results, new)
        if old and old.files == new.files:
            store.add_files({name: new.path(name) for name in new.files}, new.files)  # which mends a damaged one
            old.change(**_asked_again(old, new, results))
            result = old
        else:
            result = replace(new, **_inherited_labels(old, new)) if old else new
            result.keep_in(store)
        for other in results:
            if other is not result and not (other.superseded or other.removed) and _replaces(result, other):
                other.change(replaced_by=result.id)
                if other.weights != result.weights:
                    say(f"This replaces an earlier result named {other.name}, which had other weights and is kept too.")
    if result is not old:
        record_overlaps(store, [result])
    vars(result)["overlaps"] = store.overlaps().get(result.text_key, [])
    return result


def _earlier_answer(results: list[Result], new: Result) -> Result | None:
    """Find the stored result with the same weights, options and labels as `new`. Original labels match too.

    If no tags match, a result without tags matches one with tags.
    """

    def has_the_name(old: Result) -> bool:
        return new.name in (old.name, old.asked_as["name"]) or (new.is_fallback and not old.is_named)

    def has_the_tags(old: Result) -> bool:
        return new.tags in (old.tags, old.asked_as["tags"])

    same = [old for old in results if old.weights == new.weights and has_the_name(old)]
    same = [old for old in same if old.definition.run_key == new.definition.run_key]
    same = list(filter(has_the_tags, same)) or [old for old in same if not (old.tags and new.tags)]
    return max(reversed(same), key=lambda old: (old.files == new.files, not old.removed), default=None)


def _inherited_labels(old: Result, new: Result) -> dict[str, Any]:
    labels = {name: getattr(old, name) for name in ("name", "is_named", "is_fallback", "asked_as")}
    tags = old.tags if new.tags in ({}, old.asked_as["tags"]) else new.tags
    is_new_size = new.size_label not in (None, old.asked_as.get("size_label"))
    size = new.size_label if is_new_size else old.size_label
    labels["asked_as"] = old.asked_as | ({"size_label": size} if is_new_size else {})
    return labels | {"tags": tags, "size_label": size}


def _asked_again(old: Result, new: Result, results: list[Result]) -> dict[str, Any]:
    """The fields to change when a stored result is requested again. It is restored, and becomes its name's newest."""
    values = _inherited_labels(old, new) | {"own_notes": list(dict.fromkeys([*old.own_notes, *new.own_notes]))}
    if not new.is_fallback:
        values |= {"command": new.command, "reference_command": new.reference_command, "source": new.source}
    later = (other for other in results if other.name == old.name and (other.asked_at or 0) > (old.asked_at or 0))
    is_behind = old.superseded or any(other.weights != old.weights and other.tags == old.tags for other in later)
    if old.removed or (is_behind and not new.is_fallback):
        values |= {"asked_at": time.time(), "removed": False, "replaced_by": None}
        vars(old)["superseded"] = False
    return {name: value for name, value in values.items() if value != getattr(old, name)}


def _replaces(newer: Result, older: Result) -> bool:
    """Whether name, tags, reference and definition are all the same.

    An unnamed model must be in the same folder too.
    """
    is_same_source = newer.is_named or older.is_named or None in (newer.source, older.source)
    return (
        (newer.name, newer.tags) == (older.name, older.tags)
        and (is_same_source or newer.source == older.source)
        and newer.definition.run_key == older.definition.run_key
    )


def _superseded_among(results: list[Result]) -> set[Result]:
    """The results that a newer one replaces. Removing the newer result does not bring the older one back."""
    superseded, newer = set(), defaultdict[tuple[str, str, str], list[Result]](list)
    names = Counter(result.name for result in results)
    sharing_a_name = (result for result in results if names[result.name] > 1 and result.asked_at is not None)
    for result in sorted(sharing_a_name, key=lambda one: -(one.asked_at or 0)):
        alike = newer[result.name, json.dumps(result.tags, sort_keys=True), result.definition.run_key]
        if any(_replaces(other, result) for other in alike):
            superseded.add(result)
        else:
            alike.append(result)
    return superseded


def _mark_stale_commands(oldest_first: list[Result]) -> None:
    """Turn a result's command into a comment if the paths in it now hold other weights or give another result."""
    newest_weights = {(result.name, result.source): result.weights for result in oldest_first}
    newest_files = {(result.command, result.source): result.files for result in oldest_first}
    for result in oldest_first:
        was_overwritten = result.weights != newest_weights[result.name, result.source]
        was_overwritten &= " revision=" not in result.command and not result.is_named
        gave_another = result.files != newest_files[result.command, result.source]
        if (was_overwritten or gave_another) and not result.in_memory and not result.command.startswith("#"):
            comment = f"# Its inputs or the code have changed since: {result.command}"
            vars(result)["command"] = comment.replace("\n", "\n# ")


def matching(results: list[Result], conditions: Iterable[tuple[str, Any]]) -> list[Result]:
    """The results whose `to_dict` has all these values. A list stands for any of its values."""
    wanted: dict[str, list[Any]] = defaultdict(list)
    for key, value in conditions:
        choices = value if isinstance(value, list | tuple | set | range) else [value]
        wanted["name" if key == "model" else key] += choices
    if not wanted or not results:
        return results
    flat = [result.to_dict() for result in results]
    known = {key for values in flat for key in values}
    if unknown := [key for key in wanted if key not in known]:
        close = [key for key in known if key == f"tags.{unknown[0]}"] or difflib.get_close_matches(unknown[0], known, 1)
        raise UserError(f"No result has a {unknown[0]}." + (f" Did you mean {close[0]}?" if close else ""))
    return [
        result
        for result, values in zip(results, flat, strict=True)
        if all(any(_is_match(key, values.get(key), choice) for choice in wanted[key]) for key in wanted)
    ]


def _is_match(key: str, value: Any, wanted: Any) -> bool:
    """Values are compared as text, so that 4 is "4". A number may be written in any way, and a digest cut short."""
    value_text, wanted_text = _as_text(value), _as_text(wanted)
    if key.endswith("weights") and len(wanted_text) >= _SHORTEST_DIGEST:
        return value_text.startswith(wanted_text) or wanted_text.startswith(value_text)
    is_number = type(value) in (int, float) or (key.startswith("tags.") and _SCIENTIFIC.fullmatch(value_text))
    if is_number and re.fullmatch(rf"{_SCIENTIFIC.pattern}|-?\d*\.?\d+", wanted_text):
        return float(value_text) == float(wanted_text)
    return value_text == wanted_text


def _as_text(value: Any) -> str:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).removeprefix("torch.")
