"""The command of each record in the run-cache. Parsing a record is slow, so each is parsed once."""

import json
import os
from contextlib import suppress

from stages.files import read_cached_json, write_atomically
from stages.store.dvc_cache import Record, Store


def commands(store: Store) -> dict[str, str]:
    """By the record's key and name. A record is named by the hash of its content, so its command never changes."""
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
