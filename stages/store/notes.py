"""Dated notes in DVC's run-cache, such as a model's commit, and an index of the run-cache's records by command."""

import json
import os
from contextlib import suppress
from typing import Any, NamedTuple

from stages.store.dvc_cache import Record, Store
from stages.util.files import digest_of, read_cached_json, write_atomically


class Note(NamedTuple):
    name: str
    fact: dict[str, Any]
    time: float  # kept inside the note, since a transfer changes a file's time; 0 if it has none
    record: Record


def note_key(name: str) -> str:
    return digest_of({"note": name})


def notes_in(records: list[Record]) -> list[Note]:
    """The notes among these records, newest first."""
    notes = []
    for record in filter(is_note, records):
        content = record.content["params"]["note"]
        name = record.command.removeprefix("note ")
        notes.append(Note(name, json.loads(content["json"]), float(content.get("time", 0)), record))
    return sorted(notes, key=lambda note: (note.time, note.record.last_use), reverse=True)


def is_note(record: Record) -> bool:
    return record.command.startswith("note ") and "params" in record.content


def read_notes(store: Store, name: str) -> list[Note]:
    return notes_in(store.records(note_key(name)))


def write_note(store: Store, name: str, fact: dict[str, Any], time: float) -> None:
    """Record the fact, in place of any earlier note of the same fact."""
    same = [note for note in read_notes(store, name) if note.fact == fact]
    if same and same[0].time >= time:
        return
    content = {"cmd": f"note {name}", "params": {"note": {"json": json.dumps(fact), "time": repr(time)}}}
    store.write_record(note_key(name), content)
    for note in same:
        note.record.path.unlink(missing_ok=True)


def commands(store: Store) -> dict[str, str]:
    """Each record's command, by the record's key and name. A record never changes, so this index is cached."""
    path = store.state / "commands.json"
    known, names = read_cached_json(path) or {}, _record_names(store)
    found = {name: known[name] for name in names if name in known}
    for key in {name.partition("/")[0] for name in names if name not in known}:
        found |= {f"{key}/{record.path.name}": record.command for record in store.records(key)}
    if found != known:
        with suppress(OSError):  # a read-only home parses its records each time
            write_atomically(path, json.dumps(found).encode())
    return found


def records_named(store: Store, names: list[str]) -> list[Record]:
    keys = dict.fromkeys(name.partition("/")[0] for name in names)
    return [record for key in keys for record in store.records(key)]


def _record_names(store: Store) -> list[str]:
    walk = os.walk(store.root / "runs")
    return [f"{os.path.basename(folder)}/{name}" for folder, _, names in walk for name in names if name[0] != "."]
