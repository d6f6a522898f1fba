"""Small dated facts. Each is a run-cache record with no output, so it travels with a push or a pull."""

import json
from typing import Any, NamedTuple

from stages.files import digest_of
from stages.store.dvc_cache import Record, Store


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
