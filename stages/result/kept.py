"""The results that a home keeps: adding one, listing them, and finding some."""

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from stages.messages import UserError, printable, say, wrapped
from stages.result import old_formats, standing
from stages.result.overlap import record_overlaps, with_more_overlaps
from stages.result.paths import paths_of
from stages.result.result import Result
from stages.result.store import Fields, ResultStore, overlap_keys
from stages.store import locks
from stages.store.dvc_cache import open_stores
from stages.store.home import Home

_SCIENTIFIC = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")
_SHORTEST_DIGEST = 6  # characters of one that find it
# Results that agree in these settings have the same rows, unless the files have changed.
_CHOOSE_THE_ROWS = ("dataset", "sources", "validation_share", "split_seed", "text_field", "lines")


def open_store(home: Home) -> ResultStore:
    store = ResultStore(open_stores(home))
    old_formats.migrate(store)
    return store


def all_results(store: ResultStore) -> list[Result]:
    """Read every result, oldest first, including the superseded and the removed."""
    stored, overlaps = list(standing.read(store).values()), store.overlaps()
    _mark_stale_commands(stored)
    return [Result.of_fields(one | {"overlaps": _overlaps_of(one, overlaps)}, store) for one in stored]


def for_a_report(results: list[Result], home: Home) -> list[Result]:
    """Each result once, with its standing as it is now, and with its overlaps with the home's samples."""
    results = list({(result.id, result.name) if result.id else result: result for result in results}.values())
    own = [result for result in results if not isinstance(result.location, Path)]  # a loaded folder is whole
    if not own:
        return results
    store = open_store(home)
    record_overlaps(store, own)
    stored, overlaps = standing.read(store), store.overlaps()

    def current(result: Result) -> Result:
        now = stored.get(str(result.id), {})
        result = result.with_labels(**{key: now[key] for key in ("superseded", "asked_at") if key in now})
        return with_more_overlaps(result, _overlaps_of(result.to_fields(), overlaps))

    return [result if isinstance(result.location, Path) else current(result) for result in results]


def keep(store: ResultStore, new: Result) -> Result:
    """Store a new result, and return it. If the store has the same result already, update and return that one."""
    with locks.locked(store.caches[-1], "results"):
        stored = standing.read(store)
        named = (one for one in stored.values() if one["settings"].get("weights") == new.weights)
        old = _earlier_answer([Result.of_fields(one, store) for one in named], new)
        if old and old.files == new.files:
            kept_id = str(old.id)
            store.add_files({name: new.path(name) for name in new.files}, new.files, kept_id)  # mends a damaged one
            _ask_again(store, stored, old, new)
        else:
            new = _with_note_of_a_changed_validation_set(new, stored)
            kept_id = (new.with_labels(**_inherited_labels(old, new)) if old else new).add_to(store)
            old_formats.migrate(store, after_a_new_result=True)
        fields = standing.read(store)[kept_id]
    if kept_id not in stored:
        record_overlaps(store, [Result.of_fields(fields, store)])
    return Result.of_fields(fields | {"overlaps": _overlaps_of(fields, store.overlaps())}, store)


def _overlaps_of(fields: Fields, recorded: dict[str, list[Fields]]) -> list[Fields]:
    return [overlap for key in overlap_keys(fields) for overlap in recorded.get(key, [])]


def _with_note_of_a_changed_validation_set(new: Result, stored: standing.Stored) -> Result:
    """Held-out rows change with their corpus, and a loss that then moves says nothing about the model."""

    def chose_the_split(command: str | None) -> bool:
        return "dataset.eval_split=" in (command or "")

    def had_other_rows(old: Fields) -> bool:
        settings = old["settings"]
        if old["removed"] or settings.get("split") != "validation" or old.get("rows_digest") in (None, new.rows_digest):
            return False
        if new.settings.get("split") == "test":  # a new test file has taken the validation set's place
            is_same_request = not (chose_the_split(old.get("command")) or chose_the_split(new.command))
            return is_same_request and settings["dataset"] == new.settings["dataset"]
        return all(settings.get(key) == new.settings.get(key) for key in ("split", *_CHOOSE_THE_ROWS))

    if not any(map(had_other_rows, stored.values())):
        return new
    note = (
        f"The validation set of {new.settings['dataset']} has changed since earlier results were scored on it, so this "
        "result does not compare with those."
    )
    say(wrapped(printable(f"{note} To keep one set, put it in a file named validation, and add no file named test.")))
    return replace(new, own_notes=[*new.own_notes, note])


def _earlier_answer(results: list[Result], new: Result) -> Result | None:
    """Among results of the same weights, find the one with the options and labels of `new`. First labels match too.

    If no tags match, a result without tags matches one with tags.
    """

    def has_the_name(old: Result) -> bool:
        is_its_commit = new.labels.is_fallback and not old.labels.is_named
        return is_its_commit or new.name in (old.name, old.labels.asked_as["name"])

    def has_the_tags(old: Result) -> bool:
        return new.tags in (old.tags, old.labels.asked_as["tags"])

    same = [old for old in results if has_the_name(old) and old.definition.run_key == new.definition.run_key]
    same = list(filter(has_the_tags, same)) or [old for old in same if not (old.tags and new.tags)]
    return max(reversed(same), key=lambda old: (old.files == new.files, not old.removed), default=None)


def _inherited_labels(old: Result, new: Result) -> dict[str, Any]:
    asked_as, size = old.labels.asked_as, new.labels.size_label
    labels = {name: getattr(old.labels, name) for name in ("name", "is_named", "is_fallback", "size_label", "asked_as")}
    if size not in (None, asked_as.get("size_label")):
        labels |= {"size_label": size, "asked_as": asked_as | {"size_label": size}}
    return labels | {"tags": old.tags if new.tags in ({}, asked_as["tags"]) else new.tags}


def _ask_again(store: ResultStore, stored: standing.Stored, old: Result, new: Result) -> None:
    """A stored result that is requested again is restored, and becomes the newest of its name."""
    values = _inherited_labels(old, new) | {"own_notes": list(dict.fromkeys([*old.own_notes, *new.own_notes]))}
    result = stored[str(old.id)] | values
    del values["name"]  # which may be borrowed
    others = [] if new.labels.is_fallback else standing.rivals(stored, result)
    if not new.labels.is_fallback:
        values |= {"command": new.command, "reference_command": new.reference_command, "source": new.source}
        values["paths"] = old.paths | new.paths
        later = (one for one in stored.values() if (one.get("asked_at") or 0) > (old.labels.asked_at or 0))
        named = (one for one in later if (one["name"], one["tags"]) == (old.name, old.tags))
        if old.superseded or others or any(one["settings"].get("weights") != old.weights for one in named):
            values |= standing.next_turn(stored, result)
    store.change(str(old.id), values | {"removed": False})
    standing.replace(store, others, result)


def _mark_stale_commands(oldest_first: list[Fields]) -> None:
    """Turn a result's command into a comment if the paths in it now hold other weights or give another result."""
    newest_weights = {(one["name"], one.get("source")): one["settings"].get("weights") for one in oldest_first}
    newest_files = {(one["command"], one.get("source")): one["files"] for one in oldest_first}
    for result in oldest_first:
        command, source, settings = result["command"], result.get("source"), result["settings"]
        was_overwritten = settings.get("weights") != newest_weights[result["name"], source]
        was_overwritten &= " revision=" not in command and not result.get("is_named")
        gave_another = result["files"] != newest_files[command, source]
        if (was_overwritten or gave_another) and not settings.get("in_memory") and not command.startswith("#"):
            result["paths"] = paths_of(result)
            result["command"] = f"# Its inputs or the code have changed since: {command}".replace("\n", "\n# ")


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
